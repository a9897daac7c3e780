"""Two gloo ranks on loopback train to the losses that they reach without graphopt."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import build_tree  # noqa: F401  (each rank is a new process)
import graphopt
from compiling import BACKENDS, REGIONS, compiled, watching
from modules import WEIGHTS, Tasks, assert_close, bert, bert_batch, gradients, rows

RANKS = 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(16, 4) for _ in range(4))

    def forward(self, x):
        return x + torch.cat([head(x).tanh() for head in self.heads], dim=1)


def ddp(model):
    # Buckets this small make Dynamo split the graph, and hand us the pieces.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
    return DistributedDataParallel(model, bucket_cap_mb=0.001)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def losses(parallelize, rewrite=lambda model: model):
    torch.manual_seed(0)
    model = parallelize(torch.nn.Sequential(Block(), Block(), Block()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    call, history = rewrite(model), []
    torch.manual_seed(dist.get_rank())
    for _ in range(10):
        loss = call(torch.randn(8, 16)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


def train(parallelize, backend):
    with watching() as seen:
        ours = losses(parallelize, compiled(backend, fullgraph=False))
    return losses(parallelize), ours, seen


def interleaved_collectives(x, weights):
    totals = []
    for i, weight in enumerate(weights):
        total = F.linear(x, weight)[:, : i + 1].contiguous()
        dist.all_reduce(total)
        totals.append(total)
    return totals


def reduce_in_turn(backend):
    """Only one rank compiles, so any other order would pair tensors of different sizes."""
    x, weights = torch.randn(3, 4), list(torch.randn(4, 4, 4))
    function = interleaved_collectives
    with watching() as seen:
        ours = (compiled(backend)(function) if dist.get_rank() else function)(x, weights)
    return interleaved_collectives(x, weights), ours, seen


def batch_of_another_size(backend):
    """Alone, the cost model would batch for the one rank's size, and not for the other's."""
    torch.manual_seed(0)
    model, x = Block(), torch.randn([8, 1 << 17][dist.get_rank()], 16)
    torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad(), watching() as seen:
        return model(x)[:8], compiled(backend, {"strict": True})(model)(x)[:8], seen


SCENARIOS = {
    "ddp": lambda backend: train(ddp, backend),
    "fsdp2": lambda backend: train(fsdp2, backend),
    "collectives": reduce_in_turn,
    "sizes": batch_of_another_size,
}


def optimized(model, weights, options=None):
    return graphopt.optimize_module(model, torch.randn(8, 16), weights=weights, options=options)


OPTIMIZED_MODULES = {
    "ddp, packed": lambda model: ddp(optimized(model, "packed")),
    "ddp, kept": lambda model: ddp(optimized(model, "keep")),
    "fsdp2, kept": lambda model: fsdp2(optimized(model, "keep")),
    "fsdp2, packed": lambda model: fsdp2(optimized(model, "packed")),
    "ddp, regions": lambda model: ddp(optimized(model, "keep", REGIONS)),
    "fsdp2, regions": lambda model: fsdp2(optimized(model, "keep", {"profit": "always"})),
    "packed, fsdp2": lambda model: optimized(fsdp2(model), "packed"),
}


def bert_weights(weights):
    model, batch = bert(), bert_batch(seed=dist.get_rank())
    if weights:
        model = graphopt.optimize_module(model, batch, weights=weights, options={"strict": True})
    model = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        with model.no_sync():
            model(**batch).loss.backward()
        model(**batch).loss.backward()
        optimizer.step()
    return model.state_dict()


def gradients_of_heads(model):
    """DDP reduces once the last head has had its backward."""
    torch.manual_seed(dist.get_rank())
    for result in DistributedDataParallel(model)(rows()).values():
        result.sum().backward()
    return gradients(model)


def names(targets):
    return [getattr(target, "__name__", target) for target in targets]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    heads = Tasks()
    del heads.out
    # Before the ranks meet, all the heads go into one region.
    fused_heads = graphopt.optimize_module(copy.deepcopy(heads), rows(), options=REGIONS)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS
    )
    results = {}
    for name, scenario in SCENARIOS.items():
        for backend in BACKENDS:
            torch.compiler.reset()
            want, got, seen = scenario(backend)
            graphs = [(names(graph.before), names(graph.after)) for graph in seen]
            results[name, backend] = want, got, graphs
    results |= {name: losses(wrap) for name, wrap in OPTIMIZED_MODULES.items()}
    results |= {("bert", weights): bert_weights(weights) for weights in (None, "keep", "packed")}
    results["heads"] = gradients_of_heads(fused_heads), gradients_of_heads(heads)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_ranks_agree_with_eager(ranks, name, backend):
    for results in ranks:
        want, got, _ = results[name, backend]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "sizes"])
def test_ranks_make_the_same_rewrites(ranks, name, backend):
    first, second = (results[name, backend][2] for results in ranks)
    assert first == second
    assert any(after.count("linear") < before.count("linear") for before, after in first)


@pytest.mark.parametrize("name", OPTIMIZED_MODULES)
def test_optimized_modules_agree_with_eager(ranks, name):
    for results in ranks:
        assert results[name] == pytest.approx(results["ddp", "graphopt"][0], rel=1e-4)


@WEIGHTS
def test_bert_reaches_the_originals_weights_on_both_ranks(ranks, weights):
    for results in ranks:
        assert_close(results["bert", weights], ranks[0]["bert", None])


def test_heads_that_share_a_region_get_separate_backwards_under_ddp(ranks):
    for results in ranks:
        assert_close(*results["heads"])
