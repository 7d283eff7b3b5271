"""The GPUs that an engine may use."""

import ctypes
import os

from mscan.tools.engines.caffe.discovery import find_caffe
from mscan.tools.engines.choice import Engine

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


def count_cuda_devices() -> int:
    """Return the driver's count of visible devices. Unlike importing PyTorch, this is instant without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    device_count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(device_count)) != 0:
        return 0
    return device_count.value


def has_cuda_support(engine: Engine) -> bool:
    """Return whether the installed build of ``engine`` can use a GPU."""
    if engine.name == "caffe":
        return find_caffe().select_gpu("auto") is not None
    import torch

    return bool(torch.cuda.is_available())


def list_usable_gpus(engine: Engine) -> list[str]:
    """Return the GPUs that ``engine.device`` selects, each as a value for ``CUDA_VISIBLE_DEVICES``.

    "auto" and "cuda" select every visible GPU, "cuda:N" one, and "cpu" none.
    """
    device_count = 0 if engine.device == "cpu" else count_cuda_devices()
    if device_count == 0 or not has_cuda_support(engine):
        return []
    if visible_devices := os.environ.get(VISIBLE_DEVICES_VARIABLE):
        # CUDA ignores the first invalid entry and all later ones.
        gpu_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",")][:device_count]
    else:
        gpu_ids = [str(index) for index in range(device_count)]
    if index_text := engine.device.partition(":")[2]:
        return gpu_ids[int(index_text) : int(index_text) + 1]
    return gpu_ids


def is_gpu_engine(engine: Engine) -> bool:
    """Return whether ``engine`` names a GPU, which may be on another machine, or will select one on this machine."""
    return engine.device.startswith("cuda") or bool(list_usable_gpus(engine))
