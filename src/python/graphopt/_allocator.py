"""Makes the process's memory follow its tensors, so that a budget holds on a CPU too."""

import ctypes
import os
import platform

import torch

_M_MMAP_THRESHOLD = -3
_INITIAL_THRESHOLD = 128 << 10


def return_freed_tensors() -> None:
    """glibc learns to put blocks of up to 32 MB in its heap, where freed tensors leave holes that
    it seldom fills or returns. They can triple a step's peak, so this stops it from learning."""
    is_users_choice = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get(
        "GLIBC_TUNABLES", ""
    )
    if platform.libc_ver()[0] == "glibc" and not (is_users_choice or torch.cuda.is_initialized()):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _INITIAL_THRESHOLD)
