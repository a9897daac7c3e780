"""Packed weights. The parameters stay the user's own, and only their memory moves.

`memory` moves it and `layout` decides when. A `pack` lets a graph read its members as one tensor,
and `optimizers` step them as one.
"""
