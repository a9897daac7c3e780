"""Optimizes PyTorch's graphs: under `torch.compile`, exported, or captured into files."""

from graphopt._backends import inductor_options
from graphopt._capture import capture
from graphopt._optimize import optimize
from graphopt._program import Program, load, save

__all__ = ["Program", "capture", "inductor_options", "load", "optimize", "save"]
