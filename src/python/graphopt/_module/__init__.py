"""`optimize_module`: a model's own class, with a forward that runs optimized graphs.

`entry` decides what to optimize and `twin` is the result. Its `runner` keeps a `variant` for each
kind of call, valid while what the trace `reads` is unchanged. `plan` chooses the `packs`, and
`holders` make their members look as if they had never moved.
"""
