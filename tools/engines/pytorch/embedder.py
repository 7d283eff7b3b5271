"""Computes features with the PyTorch interpreter of a deploy net."""

import numpy as np
import torch

from mscan.layers.preprocessing import MEAN, preprocess_pixels
from mscan.tools.engines.pytorch.devices import report_out_of_memory, select_device
from mscan.tools.engines.pytorch.interpreter import Interpreter
from mscan.tools.nets.deploy import DeployNet

_MAX_GPU_THREAD_COUNT = 4


class TorchEmbedder:
    """On a CPU each thread computes its own batches with one core, so no core idles while images are decoded."""

    def __init__(self, net: DeployNet, device_name: str, precision: str, cpu_count: int) -> None:
        self.net = net
        self.row_length = net.infer_row_length()
        self._device, dtype = select_device(device_name, precision)
        is_cpu = self._device.type == "cpu"
        self.thread_count = cpu_count if is_cpu else min(cpu_count, _MAX_GPU_THREAD_COUNT)
        self.batch_size = 32 if is_cpu else 256
        self._original_thread_count = torch.get_num_threads()
        with report_out_of_memory(self._device):
            blobs = {
                layer_name: [torch.tensor(blob, device=self._device) for blob in layer_blobs]
                for layer_name, layer_blobs in net.weights.items()
            }
            self._interpreter = Interpreter(net.graph, blobs, net.output_names, dtype, training=False)
            self._mean = torch.from_numpy(MEAN).to(self._device)

    def compute_rows(self, pixels: np.ndarray) -> np.ndarray:
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        with report_out_of_memory(self._device), torch.inference_mode():
            images = preprocess_pixels(torch.from_numpy(pixels).to(self._device), self._mean)
            return torch.cat([output.flatten(1) for output in self._interpreter.forward([images])], 1).cpu().numpy()

    def close(self) -> None:
        torch.set_num_threads(self._original_thread_count)
