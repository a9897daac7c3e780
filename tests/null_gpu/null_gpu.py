"""Says what a piece of code asks of the null GPU. Run the program through `run`."""

import contextlib
import ctypes
import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

try:
    _record_to = ctypes.CDLL(None).null_gpu_record_to
except AttributeError:
    raise ImportError(
        "the null GPU is not loaded; start Python through tests/null_gpu/run"
    ) from None

# There is no stand-in for cuDNN, so PyTorch must choose among its own kernels.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass
class Record:
    """One string for each event, in order. Kernels have their mangled names."""

    launch: list[str] = field(default_factory=list)  # Also products, and copies within the device.
    to_device: list[str] = field(default_factory=list)
    to_host: list[str] = field(default_factory=list)
    sync: list[str] = field(default_factory=list)

    def named(self, part: str) -> list[str]:
        return [launch for launch in self.launch if part in launch]

    def __str__(self) -> str:
        return ", ".join(f"{kind}: {len(events)}" for kind, events in vars(self).items())


@contextlib.contextmanager
def launches() -> Iterator[Record]:
    """Records all threads. The record is filled when the block ends. Blocks do not nest."""
    record = Record()
    with tempfile.TemporaryFile("a+") as file:
        _record_to(file.fileno())
        try:
            yield record
        finally:
            _record_to(-1)
            file.seek(0)
            for line in file:
                kind, _, detail = line.rstrip().partition(" ")
                getattr(record, kind).append(detail)


def steady(call: Callable[[], object], warm_up: int = 3) -> Record:
    """The record of one call, after tracing and caching are over."""
    for _ in range(warm_up):
        call()
    with launches() as record:
        call()
    return record


def held_bytes(call: Callable[[], object]) -> int:
    """What the result of a second call keeps allocated, such as the tensors that autograd saved."""
    call()  # What a first call allocates for good does not count.
    gc.collect()  # Nor does older garbage that is freed meanwhile.
    before = torch.cuda.memory_allocated()
    _result = call()
    return torch.cuda.memory_allocated() - before
