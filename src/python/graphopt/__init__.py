"""Optimizes PyTorch's graphs: under `torch.compile`, exported, or captured into files."""

from graphopt._backends import inductor_options
from graphopt._calibrate import calibrate
from graphopt._capture import capture
from graphopt._casts.entry import dequantize, quantize
from graphopt._module.entry import optimize_module
from graphopt._module.optimized_module import OptimizedModule
from graphopt._optimize import optimize
from graphopt._options import Rule
from graphopt._program import Program, load, save
from graphopt._rule import rule
from graphopt._tune import tune

__all__ = [
    "OptimizedModule",
    "Program",
    "Rule",
    "calibrate",
    "capture",
    "dequantize",
    "inductor_options",
    "load",
    "optimize",
    "optimize_module",
    "quantize",
    "rule",
    "save",
    "tune",
]
