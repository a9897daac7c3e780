"""Optimizes a model whole, or else those of its submodules that can be captured."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from graphopt._capture import Inputs, as_call
from graphopt._logs import log
from graphopt._module.arguments import Call
from graphopt._module.holders import Holder, install_packs
from graphopt._module.plan import Groups, Selector, choose_groups, plan_packs
from graphopt._module.reads import HOOKS, has_hooks
from graphopt._module.runner import Runner, as_reason
from graphopt._module.twin import OptimizedModule, make_twin
from graphopt._options import parse_options

_WRAPPERS = (
    torch.nn.DataParallel,
    torch.nn.parallel.DistributedDataParallel,
    torch._dynamo.OptimizedModule,
)


def optimize_module(
    model: Module,
    example_inputs: Inputs,
    *,
    weights: Literal["keep", "packed"] = "keep",
    options: Mapping[str, Any] | None = None,
    exclude: Selector | Iterable[Selector] | None = None,
    group_by: Selector | Iterable[Selector] | None = None,
) -> OptimizedModule:
    """Returns a module of the model's class that shares its state and runs optimized graphs.

    Args:
        example_inputs: Positional arguments, a dict of keyword arguments, or one tensor.
        weights: `packed` moves sibling parameters into packs, in `model` itself. Build the
            optimizer afterwards.
        exclude: Parameters to leave unpacked: names or patterns, parameters, modules, or a
            function of the name, or of the name and the parameter.
        group_by: Likewise. Parameters share a pack only if each of these says the same of them.
    """
    _check_model(model, weights)
    _check_options(options)
    call = Call(*as_call(example_inputs))
    if isinstance(model, OptimizedModule):
        model = model._graphopt_runner.model
    selectors = (() if each is None else each for each in (exclude, group_by))
    groups = choose_groups(model, *selectors)
    job = _Job(options, groups if weights == "packed" else {})
    runner, reason = job.optimize(model, call)
    if reason is not None:
        optimized = job.optimize_parts(model, _record_calls(model, call))
        rest = f"optimized {optimized} of its submodules" if optimized else "left it as it is"
        warnings.warn(f"graphopt cannot capture the model, and {rest}: {reason}", stacklevel=2)
    return make_twin(runner)


def _check_model(model: Module, weights: str) -> None:
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"expected a torch.nn.Module written in Python, got {type(model).__name__}")
    if isinstance(model, _WRAPPERS):
        raise TypeError(f"optimize the model first, and then wrap it in {type(model).__name__}")
    if weights not in ("keep", "packed"):
        raise ValueError(f"weights must be 'keep' or 'packed', got {weights!r}")
    if weights == "packed" and any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise ValueError("weights that FSDP or DTensor has sharded cannot be packed")
    if isinstance(model, Holder) and weights == "packed":
        raise ValueError("the model's weights are packed already; unpack() gives a plain copy")


def _check_options(options: Mapping[str, Any] | None) -> None:
    settings = parse_options(options).settings
    if settings["pack_weights"]:
        raise ValueError("here pack_weights is spelled weights='packed', exclude= and group_by=")
    if settings["differentiate"]:
        raise ValueError("option 'training' is for captured programs; autograd does that here")
    if settings["activation_quantization"]:
        message = "activation_quantization has no effect here; it needs torch.compile"
        warnings.warn(message, stacklevel=3)


class _Job:
    def __init__(self, options: Mapping[str, Any] | None, groups: Groups) -> None:
        self._options, self._groups = options, groups

    def optimize(self, model: Module, call: Call) -> tuple[Runner, str | None]:
        """Also returns why the model cannot be captured, if so."""
        runner = Runner(model, self._options)
        try:
            if self._groups:
                with as_reason():
                    plans = plan_packs(model, call, self._groups, runner.options)
                with torch.inference_mode(False):
                    install_packs(model, plans)
            runner.prepare(call)
        except ValueError as error:
            if runner.options.strict:
                raise
            runner.reasons.append(str(error))
            return runner, runner.reasons[-1]
        return runner, None

    def optimize_parts(self, parent: Module, calls: Mapping[int, Call]) -> int:
        """Puts a twin in the place of each submodule that can be captured, and counts them."""
        count = 0
        for name, child in parent.named_children():
            is_layer = type(child).__module__.startswith("torch.") and not any(child._modules)
            if is_layer or has_hooks(child) or isinstance(child, OptimizedModule | Holder):
                continue
            if id(child) in calls and not isinstance(child, torch.jit.ScriptModule):
                runner, reason = self.optimize(child, calls[id(child)])
                if reason is None:
                    parent._modules[name] = make_twin(runner)
                    count += 1
                    continue
                log.info("%s stays eager: %s", name, reason)
            count += self.optimize_parts(child, calls)
        return count


def _record_calls(model: Module, call: Call) -> dict[int, Call]:
    """Each submodule's first call, by its id. A copy runs, so that the model stays as it is."""
    calls: dict[int, Call] = {}
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        state = vars(module)
        memo |= {id(state[name]): type(state[name])() for name in HOOKS if name in state}
        memo |= {id(t): t.detach() for t in state.values() if isinstance(t, Tensor) and t.grad_fn}
    try:
        memo |= {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in call.tensors()}
        trial, call = copy.deepcopy((model, call), memo)
        for module in model.modules():

            def record(_: Module, args: Any, kwargs: Any, key: int = id(module)) -> None:
                calls.setdefault(key, Call(args, dict(kwargs)))

            memo[id(module)].register_forward_pre_hook(record, with_kwargs=True)
        devices = {t.device for t in (*call.tensors(), *model.parameters()) if t.is_cuda}
        with torch.random.fork_rng(list(devices)):
            trial(*call.args, **call.kwargs)
    except Exception as error:  # The model's own, which its first real call will raise again.
        log.info("the model's trial run ended early: %s", error)
    return calls
