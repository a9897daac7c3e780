"""Lends the core the threads that PyTorch's own ops run on."""

import ctypes
import functools

from graphopt._torch import bindings


@functools.cache
def parallel_for_address() -> int:
    parallel_for = ctypes.CDLL(bindings.__file__).torch_parallel_for
    return ctypes.cast(parallel_for, ctypes.c_void_p).value or 0
