"""Importing this lets Inductor generate vector code with conda-forge's PyTorch.

That build keeps SLEEF in a library that generated code does not link. Inductor's probe then fails,
and it silently generates scalar code: a slower peer, and other kernels, than most users have.
"""

import ctypes
import sys
from pathlib import Path

from torch._inductor import config

if (_sleef := Path(sys.base_prefix, "lib", "libsleef.so")).exists():
    ctypes.CDLL(str(_sleef), ctypes.RTLD_GLOBAL)
    config.cpp.vec_isa_ok = True
