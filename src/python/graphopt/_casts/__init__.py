"""`quantize` and `dequantize`: casts between wide floats and FP8 or MXFP8.

`entry` calls the PyTorch ops that `ops` registers. Those check their arguments against a `recipe`,
and run the core's `kernels`, or the same `formulas` in PyTorch's ops on a device that has none.
"""
