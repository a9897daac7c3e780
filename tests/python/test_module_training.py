"""`optimize_module`: whole runs of the workloads reach the original's weights."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_map_only

from modules import WEIGHTS, assert_close, optimized
from workloads.agreement import tensor_leaves
from workloads.idioms import IDIOMS
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS

STEPS = 100
WORKLOADS = {**MODELS, **IDIOMS, **{name: RECOMMENDERS[name] for name in ("multi_gate", "fibinet")}}


def batches(name):
    """A few full ones and a short one. Doubles keep rounding from growing into a difference."""
    if name in RECOMMENDERS:
        made = [WORKLOADS[name]()[1] for _ in range(3)]
        made.append(tree_map_only(torch.Tensor, lambda x: x[:7], made[0]))
    else:
        made = [WORKLOADS[name](batch=count)[1] for count in (8, 8, 8, 3)]
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, made)


def loss_of(result):
    return sum((tensor - 0.3).square().mean() for tensor in tensor_leaves(result))


def train(build, data):
    def start():
        model = build()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    (model, optimizer, schedule), evaluations = (parts := start()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model(*data[step % len(data)])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            with torch.no_grad():
                evaluations.append(loss_of(model.eval()(*data[0])))
            model.train()
        if step == STEPS // 2:
            torch.save([part.state_dict() for part in parts], file := io.BytesIO())
            model, optimizer, schedule = parts = start()
            for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(state)
    return model.state_dict(), evaluations


@pytest.fixture
def _doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_doubles")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_whole_run_reaches_the_originals_weights(name):
    model, data = WORKLOADS[name]()[0], batches(name)
    for bag in getattr(model, "bags", ()):
        bag.sparse = False  # AdamW takes no sparse gradients.
    want = train(lambda: copy.deepcopy(model), data)
    assert_close(train(lambda: optimized(model, data[0]), data), want, 1e-7)


@WEIGHTS
def test_batched_norms_leave_an_earlier_calls_backward_intact(weights):
    model, inputs = IDIOMS["normed_experts"]()
    fast = optimized(model, inputs, weights=weights, options={"profit": "always"})
    for each in (model, fast):
        unbatched = each.experts[0](*inputs)
        (loss_of(unbatched) + loss_of(each(*inputs))).backward()
    assert_close(fast.state_dict(), model.state_dict())
