"""A training step as a CUDA graph: launching its small kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_WARM_UP_STEP_COUNT = 2


class CapturedStep:
    """Captures ``run_step``, whose inputs are device tensors with the shapes and dtypes of ``arrays``.

    The tensors in ``state``, which a step updates, keep their values through warm-up and capture.
    """

    def __init__(
        self, run_step: Callable[[list[Tensor]], Tensor], arrays: Sequence[np.ndarray], state: Sequence[Tensor]
    ) -> None:
        self._inputs = [torch.from_numpy(array).cuda() for array in arrays]
        saved_state = [tensor.clone() for tensor in state]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # cuDNN's autotuning stays off: it takes longer than the few percent that it saves in 50,000 steps.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEP_COUNT):  # Triton compiles and the libraries allocate, which capture forbids.
                run_step(self._inputs)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._output = run_step(self._inputs)
        for tensor, saved_tensor in zip(state, saved_state, strict=True):
            tensor.copy_(saved_tensor)

    def replay(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """Enqueue one step on ``arrays``, without waiting for the GPU."""
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._output.clone()
