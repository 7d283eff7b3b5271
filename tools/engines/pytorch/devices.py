"""Converts ``--device`` and ``--precision`` to PyTorch's types, and reports a device that runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mscan.data_prep.errors import MscanError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Outside PyTorch's allocator, CUDA and its libraries report a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY_MARKERS = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


def has_cpu_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def select_device(name: str, precision: str) -> tuple[torch.device, torch.dtype]:
    """``name`` is "auto", "cpu", "cuda" or "cuda:N"; ``precision`` is a key of ``DTYPES``."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        if precision == "bf16" and not has_cpu_bf16():
            raise MscanError("this CPU has no bfloat16 instructions; use --precision fp32")
        return torch.device("cpu"), DTYPES[precision]
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise MscanError(f"--device {name}: PyTorch finds {torch.cuda.device_count()} GPUs")
    torch.backends.cudnn.allow_tf32 = False  # TF32 has a 10-bit mantissa, too few to match Caffe within 1e-4.
    return torch.device("cuda", index), DTYPES[precision]


@contextmanager
def report_out_of_memory(device: torch.device) -> Iterator[None]:
    """Convert a failed allocation on ``device`` to a one-line ``MscanError``."""
    try:
        yield
    except RuntimeError as error:
        if not any(marker in str(error) for marker in _OUT_OF_MEMORY_MARKERS):
            raise
        remedy = "lower --batch-size, free the GPU, or use another --device"
        raise MscanError(f"{device} is out of memory; {remedy}") from error
