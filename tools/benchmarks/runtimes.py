"""The fastest ways that PyTorch has to run a model for inference. Call each under `no_grad`."""

import copy
import functools
import io
import tempfile
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from torch._inductor import aoti_compile_and_package, aoti_load_package, config
from torch.nn import Module

from peers import Step, compiled
from workloads.optimus import optimus_options

Inputs = tuple[Tensor, ...]


def eager(model: Module, inputs: Inputs) -> Step:
    return functools.partial(model, *inputs)


def optimus_frozen(model: Module, inputs: Inputs) -> Step:
    options = optimus_options() | {"freezing": True, "cpp_wrapper": True}
    step = functools.partial(compiled(model, {"options": options}), *inputs)
    with config.patch(freezing=True):  # Dynamo reads it too, while it traces.
        step()
    return step


def aot_inductor(model: Module, inputs: Inputs) -> Step:
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        aoti_compile_and_package(torch.export.export(model, inputs), package_path=file.name)
        run = aoti_load_package(file.name).loader.run
    return lambda: run(list(inputs))


def torchscript(model: Module, inputs: Inputs) -> Step:
    jit: Any = torch.jit
    traced = jit.trace(copy.deepcopy(model), inputs, check_trace=False)
    return functools.partial(jit.optimize_for_inference(traced), *inputs)


def onnx_runtime(model: Module, inputs: Inputs) -> Step:
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, dynamo=False)  # type: ignore[arg-type]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), settings)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, None, feed)


INFERENCE_PEERS: dict[str, Callable[[Module, Inputs], Step]] = {
    peer.__name__: peer for peer in (eager, optimus_frozen, aot_inductor)
}
if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no TorchScript.
    INFERENCE_PEERS["torchscript"] = torchscript
