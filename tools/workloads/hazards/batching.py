"""Independent calls of one op, which batching may join."""

import torch
import torch.nn.functional as F

from workloads.hazards.common import N, case, many


class _Heads(torch.nn.Module):
    """N linear layers on one input, each followed by ``after``."""

    def __init__(self, after):
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(4, 6) for _ in range(N))
        self.after = after

    def forward(self, x):
        return tuple(self.after(head(x)) for head in self.heads)


@case
def sub_with_alpha():
    """Batched subtractions must keep their alpha."""

    def fn(*t):
        return tuple(torch.sub(a, b, alpha=3) for a, b in zip(t[:N], t[N:], strict=True))

    return fn, many(3, 4, n=2 * N)


@case
def div_rounding_modes():
    """True, floor and truncating divisions of one shape are three different operations."""

    def fn(*t):
        pairs = list(zip(t[:N], t[N:], strict=True))
        rounded = [torch.div(a, b, rounding_mode=m) for m in ("floor", "trunc") for a, b in pairs]
        return (*rounded, *(a / b for a, b in pairs))

    tops = tuple(torch.randint(-20, 20, (3, 4)) for _ in range(N))
    return fn, tops + tuple(torch.randint(2, 7, (3, 4)) for _ in range(N))


@case
def relu_mixed_dtypes():
    """Stacking an int64 sibling with float ones changes its dtype and rounds its values."""

    def fn(*xs):
        return tuple(F.relu(x) for x in xs)

    return fn, (*many(3, 4), torch.full((3, 4), 2**24 + 1))


@case
def relu_inplace_on_inputs():
    """An in-place relu must write to its own operand, not to a stacked copy."""

    def fn(*xs):
        return tuple(F.relu(x, inplace=True) + 1 for x in xs)

    return fn, many(3, 4)


@case
def detach_keeps_alias():
    """A detached tensor shares storage with its source and needs no gradient."""

    def fn(*xs):
        return tuple(x.detach() for x in xs)

    return fn, many(3, 4, grad=True)


@case
def mutation_between_siblings():
    """Siblings that read one tensor before and after it is updated cannot share a read."""

    def fn(x):
        outs = []
        for _ in range(N):
            outs.append(torch.sigmoid(x))
            x.add_(1)
        return tuple(outs)

    return fn, (torch.randn(3, 4),)


@case
def sibling_under_no_grad():
    """A sibling computed under no_grad must not be grouped with differentiable ones."""

    def fn(*xs):
        with torch.no_grad():
            frozen = torch.tanh(xs[0])
        return torch.stack([frozen] + [torch.tanh(x) for x in xs[1:]]) * 2

    return fn, many(3, 4, n=N + 1, grad=True)


@case
def detached_sibling_gets_no_grad():
    """The weight of a head that never reaches the loss has gradient None, not zeros."""

    def fn(x, *ws):
        ys = [F.linear(x, w) for w in ws]
        return torch.cat([*ys[:-1], ys[-1].detach()], dim=1)

    return fn, (torch.randn(3, 4), *many(6, 4, n=N + 1, grad=True))


@case
def detach_after_differentiable_write():
    """A write gives a plain tensor and its views a gradient, so detaching them is no no-op."""

    def fn(x, w):
        y = torch.zeros_like(x)
        row = y[0]
        y[0] = w
        return y.detach() * 2, row.detach() * 2, y * 3

    return fn, (torch.randn(2, 3), torch.randn(3, requires_grad=True))


@case
def siblings_after_differentiable_write():
    """Look-alike siblings differ in `requires_grad` once some were written with a weight."""

    def fn(w, *xs):
        ys = [x.exp() + 1 for x in xs]
        for y in ys[:2]:
            y[0] = w
        return tuple(y.tanh() for y in ys)

    return fn, (torch.randn(4, requires_grad=True), *many(3, 4))


@case
def dependent_siblings():
    """Look-alike operations that feed one another cannot run in one batch."""

    def fn(*xs):
        first = [torch.tanh(x) for x in xs]
        second = [torch.tanh(first[i] + first[i - 1]) for i in range(N)]
        return tuple(first + second)

    return fn, many(3, 4)


@case
def dropout_masks_stay_independent():
    """Repeated dropouts of one tensor draw different masks and keep the right scale."""

    def fn(x):
        ys = torch.stack([F.dropout(x, 0.5, training=True) for _ in range(N)])
        differ = (ys[1:] != ys[:-1]).any(dim=1)
        return differ, ((ys == 0) | (ys == 2)).all()

    return fn, (torch.ones(256),)


@case
def linear_then_view():
    """Merged projections of one input must each stay viewable as a flat tensor."""
    return _Heads(lambda y: y.view(-1)), (torch.randn(3, 4),)


@case
def linear_then_inplace_relu():
    """In training, a merged projection must still accept an in-place activation."""
    return _Heads(torch.nn.ReLU(inplace=True)), (torch.randn(3, 4),)


@case
def linear_broadcast_bias():
    """A one-element bias broadcasts over its own layer only and cannot be concatenated as is."""

    def fn(x, *t):
        return tuple(F.linear(x, w, b) for w, b in zip(t[:N], t[N:], strict=True))

    return fn, (torch.randn(3, 4), *many(6, 4), *many(1, n=2), *many(6, n=N - 2))


@case
def linear_outside_autocast():
    """A linear kept in float32 must not be merged into an autocast region, or the reverse."""

    def fn(x, *ws):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            low = [F.linear(x, w) for w in ws[:-1]]
        return (*low, F.linear(x, ws[-1]))

    return fn, (torch.randn(3, 4), *many(6, 4, n=N + 1))


@case
def layernorm_bf16_input_fp32_affine():
    """Layer norm returns the input dtype even when its weight and bias are wider."""

    def fn(w, b, *xs):
        return tuple(F.layer_norm(x, (8,), w, b) for x in xs)

    return fn, many(8, n=2) + tuple(x.bfloat16() for x in many(3, 8))


@case
def dynamic_linear_batch():
    """Batched linears over a symbolic row count must work at other row counts."""

    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 6) for _ in range(N))

        def forward(self, *xs):
            return torch.cat(
                [torch.tanh(f(x)) for f, x in zip(self.layers, xs, strict=True)], dim=1
            )

    return Towers(), many(3, 4)


@case
def batch_norm_updates_running_stats():
    """Batch norm's schema declares no write, yet each sibling must update its own statistics."""

    def fn(*t):
        norms = zip(t[:N], t[N : 2 * N], t[2 * N :], strict=True)
        return torch.cat(
            [F.batch_norm(x, mean, var, training=True) for x, mean, var in norms], dim=1
        )

    return fn, many(6, 4) + many(4) + tuple(torch.ones(4) for _ in range(N))


@case
def batch_norm_repeated_and_unused():
    """Identical batch norms each move the statistics, even the one whose result is dropped."""

    def fn(x, mean, var):
        ys = [F.batch_norm(x, mean, var, training=True) for _ in range(3)]
        return ys[0] + ys[1]

    return fn, (torch.randn(6, 4), torch.randn(4), torch.ones(4))


@case
def embedding_padding_rows():
    """In tables of unequal height, each table's own padding row gets no gradient."""

    def fn(ids, *tables):
        return torch.cat(
            [F.embedding(ids[:, i], t, padding_idx=i % 3) for i, t in enumerate(tables)], dim=1
        )

    tables = tuple(torch.randn(3 + i, 4, requires_grad=True) for i in range(N))
    return fn, (torch.arange(3).repeat(N, 2).t().contiguous(), *tables)


@case
def equal_results_stay_separate():
    """Two equal expressions are two tensors if one is written later, or if both are returned."""

    def fn(x):
        kept, changed = x.tanh(), x.tanh()
        changed.mul_(2)
        return kept + changed, x.exp(), x.exp()

    return fn, (torch.randn(3, 4),)
