"""Does a rewritten callable behave like eager PyTorch?

Compared: values, shapes, dtypes, strides, requires_grad, writes to inputs and buffers, which
outputs alias an input or each other, and gradients (None included).
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Function = Callable[..., Any]
Build = Callable[[], tuple[Function, tuple[Any, ...]]]
Rewrite = Callable[[Function, tuple[Any, ...]], Function]

_SHAKES = 4


@dataclass(frozen=True)
class Observation:
    outputs: list[Tensor]
    state: list[Tensor]  # The inputs and buffers after the call.
    aliases: list[list[bool]]
    gradients: Sequence[Tensor | None]


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def expect_agreement(
    build: Build,
    rewrite: Rewrite,
    *,
    resize: bool = False,
    gradients: bool = True,
    lossy: bool = False,
    autocast: bool = False,
    shakes: bool = False,
) -> None:
    """Raises AssertionError unless `rewrite(function, inputs)` behaves like `function`.

    Args:
        build: Makes the function and its inputs. It is called once for each side, on one seed.
        resize: Call each side again with twice the rows in every input.
        gradients: False runs both sides under `no_grad`.
        lossy: Allow the gradients the error of activations saved in FP8.
        autocast: Float32 values have passed through 16 bits, and get their tolerance.
        shakes: Also allow what a last place of bfloat16 in the inputs and tangents does to eager.
    """
    expect_close = functools.partial(_expect_close, autocast=autocast)
    with torch.set_grad_enabled(gradients):
        eager = _observe_calls(build, lambda function, _: function, resize)
        rewritten = _observe_calls(build, rewrite, resize)
        shaken = [_observe_calls(build, _shaking(i), resize) for i in range(_SHAKES * shakes)]
    for call, (want, got) in enumerate(zip(eager, rewritten, strict=True)):
        others = [each[call] for each in shaken]
        for i, (a, b) in enumerate(zip(want.outputs, got.outputs, strict=True)):
            expect_close(f"output {i}", a, b, [other.outputs[i] for other in others])
            assert a.requires_grad == b.requires_grad, f"output {i}: requires_grad differs"
            strides = zip(a.shape, a.stride(), b.stride(), strict=True)
            assert not a.numel() or all(n == 1 or x == y for n, x, y in strides), (
                f"output {i}: strides are {b.stride()}, not {a.stride()}"
            )
        for i, (a, b) in enumerate(zip(want.state, got.state, strict=True)):
            expect_close(f"input or buffer {i} after the call", a, b, [o.state[i] for o in others])
        assert want.aliases == got.aliases, "aliasing differs"
        for i, pair in enumerate(zip(want.gradients, got.gradients, strict=True)):
            expect_close(f"gradient {i}", *pair, [o.gradients[i] for o in others], lossy=lossy)


def _shaking(seed: int) -> Rewrite:
    def rewrite(function: Function, inputs: tuple[Any, ...]) -> Function:
        rng = torch.Generator().manual_seed(seed)

        def shake(x: Tensor) -> Tensor:
            return (x * (1 + (2 * torch.rand(x.shape, generator=rng) - 1) * 2**-7)).to(x.dtype)

        for tensor in filter(Tensor.is_floating_point, tensor_leaves(inputs)):
            elements = tensor.new_empty(0).set_(tensor.untyped_storage())
            elements.copy_(shake(elements))

        def call(*arguments: Any) -> Any:
            results = function(*arguments)
            for result in tensor_leaves(results):
                if result.grad_fn is not None:
                    result.register_hook(shake)
            return results

        return call

    return rewrite


def _observe_calls(build: Build, rewrite: Rewrite, resize: bool) -> list[Observation]:
    torch.manual_seed(0)
    function, inputs = build()
    input_sets = [inputs]
    if resize:
        input_sets.append(tree_map_only(Tensor, _with_twice_the_rows, inputs))
    module = function if isinstance(function, torch.nn.Module) else torch.nn.Module()
    call = rewrite(function, inputs)
    return [_observe(call, arguments, module) for arguments in input_sets]


def _with_twice_the_rows(tensor: Tensor) -> Tensor:
    more = tensor + 1 if tensor.is_floating_point() else tensor.flip(0)  # Indices stay in range.
    return torch.cat([tensor, more]).detach().requires_grad_(tensor.requires_grad)


def _observe(call: Function, arguments: tuple[Any, ...], module: torch.nn.Module) -> Observation:
    inputs, outputs = tensor_leaves(arguments), tensor_leaves(call(*arguments))
    storages = [t.untyped_storage().data_ptr() for t in (*inputs, *outputs)]
    aliases = [
        [output.numel() > 0 and output.untyped_storage().data_ptr() == s for s in storages]
        for output in outputs
    ]
    leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    gradients: Sequence[Tensor | None] = [None] * len(leaves)
    if roots and leaves and torch.is_grad_enabled():
        rng = torch.Generator().manual_seed(1)
        tangents = [(torch.rand(root.shape, generator=rng) + 0.5).to(root.dtype) for root in roots]
        gradients = torch.autograd.grad(roots, leaves, tangents, allow_unused=True)
    state = [t.detach().clone() for t in (*inputs, *module.buffers())]
    return Observation(outputs, state, aliases, gradients)


def _expect_close(
    label: str,
    want: Tensor | None,
    got: Tensor | None,
    shaken: Sequence[Any],
    autocast: bool,
    lossy: bool = False,
) -> None:
    if want is None or got is None:
        assert want is got, f"{label}: only one side is None"
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (
        f"{label}: is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    )
    if not want.numel():
        return
    if not want.is_floating_point():
        assert torch.equal(got, want), f"{label}: values differ"
        return
    tolerance = 2e-2 if autocast or want.element_size() == 2 else 1e-4
    want, got = want.detach().to_dense().double(), got.detach().to_dense().double()
    absolute = 0.15 * want.nan_to_num(0, 0, 0).abs().max().item() if lossy else tolerance
    absolute += 2 * max(
        ((x - want).nan_to_num(0, 0, 0).abs().max().item() for x in shaken), default=0
    )
    assert torch.allclose(got, want, rtol=tolerance, atol=absolute, equal_nan=True), (
        f"{label}: values differ by up to {(got - want).abs().max():.3g}"
    )
