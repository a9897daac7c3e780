"""Ways to run `torch.compile` with our backends, and to see what they did."""

import contextlib
import dataclasses
from unittest import mock

import torch

import graphopt
from calls import calls_in
from graphopt._live.optimizer import Optimizer

BACKENDS = ["graphopt_eager", "graphopt"]
REGIONS = {"profit": "always", "strict": True}
ALWAYS = REGIONS | {"fuse_tiles": False}  # A region would leave the other passes nothing to do.


def compiled(backend="graphopt_eager", options=ALWAYS, fullgraph=True, **settings):
    """A rewrite for `expect_agreement`."""

    def rewrite(function, _inputs=()):
        return torch.compile(
            function, backend=backend, options=options, fullgraph=fullgraph, **settings
        )

    return rewrite


@dataclasses.dataclass
class Optimized:
    stage: str  # Or "pair", for which the module is the forward.
    module: torch.fx.GraphModule
    before: list
    after: list


@contextlib.contextmanager
def watching():
    """Lists each graph as it is optimized, a subgraph before its caller. Caches are off."""
    seen = []

    def watch(method, stage=None):
        def watched(optimizer, module, *args, **kwargs):
            before = calls_in(module)
            method(optimizer, module, *args, **kwargs)
            seen.append(Optimized(stage or optimizer._stage, module, before, calls_in(module)))

        return mock.patch.object(Optimizer, method.__name__, watched)

    no_caches = torch._inductor.config.patch(fx_graph_cache=False)
    with watch(Optimizer.optimize), watch(Optimizer.optimize_pair, "pair"), no_caches:
        yield seen


def calls_left(model, inputs, options=None):
    """The names of the calls in Dynamo's graph, after our passes."""
    names = []

    def backend(module, _inputs):
        optimized = graphopt.optimize(module, {"strict": True, **(options or {})})
        names.extend(getattr(t, "__name__", t).split(".")[0] for t in calls_in(optimized))
        return optimized

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return names
