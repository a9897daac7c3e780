"""Captures PyTorch models as graphs, optimizes them, and turns them back into modules."""

from graphopt._capture import capture
from graphopt._program import Program, load, optimize, save

__all__ = ["Program", "capture", "load", "optimize", "save"]
