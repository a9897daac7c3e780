"""`optimize_module`: a model's own class, with a forward that runs optimized graphs.

A call goes from `optimized_module` to its `runner`, which keeps a `capture` and a `graph` for each
kind of call. Beside that path, `packing` lays sibling parameters side by side.
"""
