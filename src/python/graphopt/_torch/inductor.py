"""Those of Inductor's private names that take seconds to import."""

from graphopt._torch.releases import refusing_other_releases

with refusing_other_releases():
    import torch._inductor.lowering  # Completes the table of decompositions.
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_utils import get_node_storage
    from torch._inductor.lookup_table.choices import LookupTableChoices
    from torch._inductor.virtualized import V
