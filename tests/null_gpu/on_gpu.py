"""What the tests on the null GPU share. None may look at a value that the device computed."""

import functools

import torch
from torch import nn

import graphopt

BF16 = {"device": "cuda", "dtype": torch.bfloat16}


class Siblings(nn.Module):
    """Layers that read one input."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda", dtype=dtype, requires_grad=True)


def optimized(model, inputs, dynamic=False, **options):
    """A call of the optimized program."""
    program = graphopt.optimize(graphopt.capture(model, inputs, dynamic=dynamic), options)
    return functools.partial(program.to_fx(), *program.example_inputs)


def calls_of(name, module):
    return sum(name in str(node.target) for node in module.graph.nodes)


def layout(tensor):
    """What a caller can see of a result without reading it."""
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return tensor.dtype, tensor.shape, strides


def saved_dtypes(call):
    """Those of the tensors that autograd keeps. The backward then runs."""
    dtypes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: dtypes.append(t.dtype) or t, lambda t: t
    ):
        result = call()
    result.backward(torch.empty_like(result))
    return dtypes
