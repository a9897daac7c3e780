"""Runs the regions that `fuse_tiles` forms, on the core's runtime.

`region.py` hands it tensors, `autograd.py` joins it to autograd, and `ops.py` to the dispatcher.
`separate_results.py` is for the regions that serve several backwards.
"""
