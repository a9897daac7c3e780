"""Optimizes PyTorch's own FX graphs in place.

A graph is described to the core, which answers with a list of edits. Nodes that were only
normalized stay as they are, with all that PyTorch has recorded on them.
"""
