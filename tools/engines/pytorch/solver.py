"""Caffe's solver: steps, validation and snapshots."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from mscan.data_prep.errors import MscanError
from mscan.data_prep.files import write_bytes
from mscan.layers.solver_checks import check_classifier_size
from mscan.prototxt.schema import TEST, TRAIN, NetParameter, SolverState
from mscan.tools.engines.pytorch.batches import BatchLoader
from mscan.tools.engines.pytorch.cuda_graph import CapturedStep
from mscan.tools.engines.pytorch.interpreter import Interpreter
from mscan.tools.engines.pytorch.optimiser import Optimiser
from mscan.tools.engines.pytorch.parameters import Parameters
from mscan.tools.engines.pytorch.settings import count_rate_drops, read_solver_settings
from mscan.tools.nets import caffe_files
from mscan.tools.nets.graph import Graph, build_graph, find_data_config
from mscan.tools.nets.passes import CUDA_TRAINING_PASSES, TRAINING_PASSES, Pass, select_norm_pool_kernel

_CPU_VALIDATION_BATCH_SIZE, _GPU_VALIDATION_BATCH_SIZE = 64, 256
_HOST_MEMORY_LIMIT_BYTES = 2**29  # Market-1501 fits.


def select_passes(device: torch.device) -> Sequence[Pass]:
    if device.type == "cpu":
        return TRAINING_PASSES
    if device.type == "cuda" and find_spec("triton"):
        return CUDA_TRAINING_PASSES
    return [rewrite for rewrite in TRAINING_PASSES if rewrite is not select_norm_pool_kernel]


class Solver:
    """As in Caffe, paths inside the solver file are relative to the working directory.

    ``passes`` and ``use_streams`` let tests and benchmarks turn optimisations off.
    """

    def __init__(
        self,
        path: Path,
        device: torch.device,
        dtype: torch.dtype,
        passes: Sequence[Pass] | None = None,
        use_streams: bool = True,
    ) -> None:
        self.settings = read_solver_settings(path)
        self.iteration = 0
        self._device = device
        self._dtype = dtype
        self._is_cuda = device.type == "cuda"
        self._generator = torch.default_generator
        if self._is_cuda:
            torch.cuda.set_device(device)
            torch.cuda.init()
            self._generator = torch.cuda.default_generators[device.index]
        self._seed = self.settings.random_seed if self.settings.random_seed >= 0 else torch.seed() % 2**31
        self.graph, self.loader = self._load_net(TRAIN)
        self._test_net = self._load_net(TEST) if self.settings.test_iter else None
        self.parameters = Parameters(self.graph, device, dtype, self._seed)
        self._interpreter = Interpreter(
            self.graph,
            self.parameters.trainable_blobs,
            list(self.graph.loss_weights),
            dtype,
            training=True,
            passes=select_passes(device) if passes is None else passes,
            use_streams=use_streams and self._is_cuda,
        )
        self.parameters.track_dropped_biases(self._interpreter.layers)
        self._loss_weights = self.parameters.values.new_tensor(list(self.graph.loss_weights.values()))
        self.optimiser = Optimiser(self.settings, self.parameters)
        self._captured_step: CapturedStep | None = None

    def _load_net(self, phase: int) -> tuple[Graph, BatchLoader]:
        path = Path(self.settings.net)
        net = caffe_files.read_prototxt(path, NetParameter)
        config = find_data_config(net, phase, str(path))
        limit_bytes = torch.cuda.mem_get_info(self._device)[0] // 2 if self._is_cuda else _HOST_MEMORY_LIMIT_BYTES
        loader = BatchLoader(config, self._device, limit_bytes)
        graph = build_graph(net, phase, str(path), loader.image_shape)
        if not any(graph.loss_weights.values()) and phase == TRAIN:
            raise MscanError(f"{path} has no layer with a loss_weight")
        try:
            label_blob = next(name for name, value in graph.values.items() if value == graph.inputs[1])
            check_classifier_size(net, label_blob, loader.reader.count_classes())
        except ValueError as error:
            raise MscanError(f"{path}: {error}") from error
        return graph, loader

    def run_step(self) -> Tensor:
        """Run one iteration. Returns the total loss (Eq. 7), then each output in ``graph.loss_weights``."""
        batch_count = self.settings.iter_size
        arrays = self.loader.read_arrays(range(self.iteration * batch_count, (self.iteration + 1) * batch_count))
        if self._is_cuda and not self._captured_step:
            state = self.parameters.values, *self.optimiser.histories
            self._captured_step = CapturedStep(self._train_on_batches, arrays, state)
        self.optimiser.set_iteration(self.iteration)
        # Dropout depends only on the seed and the iteration, so a resumed run equals an unbroken one.
        self._generator.manual_seed((self._seed * 1_000_003 + self.iteration) % 2**63)
        self.iteration += 1
        if self._captured_step:
            return self._captured_step.replay(arrays)
        return self._train_on_batches([torch.from_numpy(array).to(self._device) for array in arrays])

    def _train_on_batches(self, tensors: list[Tensor]) -> Tensor:
        """As in Caffe, the loss is a mean over the ``iter_size`` batches, and the outputs are the last batch's."""
        parameters = self.parameters
        parameters.round_filters()
        losses: list[Tensor] = []
        for batch in zip(*(tensor.chunk(self.settings.iter_size) for tensor in tensors), strict=True):
            outputs = torch.stack(self._interpreter.forward(self.loader.assemble_batch(batch)))
            loss = (outputs * self._loss_weights).sum()
            gradients = parameters.compute_gradients(loss)
            self._interpreter.finish_step()
            parameters.store_gradients(gradients, accumulate=bool(losses))
            parameters.update_statistics(self._interpreter.operations.statistics)
            losses.append(loss.detach())
        self.optimiser.apply_update()
        return torch.cat([torch.stack(losses).mean(0, keepdim=True), outputs.detach()])

    @torch.no_grad()
    def run_validation(self) -> dict[str, float]:
        """Return the test net's outputs, each a mean over ``test_iter`` batches."""
        if self._test_net is None:
            return {}
        graph, loader = self._test_net
        batch_count = self.settings.test_iter[0]
        merged_batch_size = _GPU_VALIDATION_BATCH_SIZE if self._is_cuda else _CPU_VALIDATION_BATCH_SIZE
        merge_count = max(1, merged_batch_size // loader.config.batch_size)
        completed_validation_count = max(0, self.iteration // max(1, self.settings.test_interval) - 1)
        iterations = range(batch_count * completed_validation_count, batch_count * (completed_validation_count + 1))
        interpreter = Interpreter(graph, self.parameters.get_blobs(), list(graph.loss_weights), self._dtype)
        sums = self.parameters.values.new_zeros(len(graph.loss_weights))
        for start in range(0, batch_count, merge_count):
            merged_iterations = iterations[start : start + merge_count]
            outputs = interpreter.forward(loader.load_batch(merged_iterations))
            sums += torch.stack(outputs) * len(merged_iterations)
        return dict(zip(graph.loss_weights, (sums / batch_count).tolist(), strict=True))

    def write_snapshot(self) -> str:
        """Write a ``.caffemodel`` and a ``.solverstate`` as Caffe does. Returns the path of the former."""
        stem = f"{self.settings.snapshot_prefix}_iter_{self.iteration}"
        current_step = count_rate_drops(self.settings, self.iteration - 1) if self.iteration else 0
        state = SolverState(iter=self.iteration, learned_net=f"{stem}.caffemodel", current_step=current_step)
        for history in self.optimiser.histories:
            state.history.extend(map(caffe_files.encode_blob, self.parameters.copy_arrays(history)))
        model = caffe_files.encode_weights(self.graph.name, self.parameters.copy_weights(), self.graph.messages)
        write_bytes(Path(state.learned_net), model)
        write_bytes(Path(f"{stem}.solverstate"), state.SerializeToString())
        return str(state.learned_net)

    def restore_snapshot(self, path: Path) -> None:
        state = caffe_files.read_binary_message(path, SolverState)
        arrays = caffe_files.decode_blobs(state.history, path)
        histories = self.optimiser.histories
        if [array.shape for array in arrays] != [blob.shape for blob in self.graph.blobs] * len(histories):
            raise MscanError(f"{path} does not fit {self.settings.net} with the solver type {self.settings.type}")
        self.load_weights(Path(state.learned_net))
        for history, history_arrays in zip(histories, batched(arrays, len(self.graph.blobs)), strict=True):
            self.parameters.assign_arrays(history, history_arrays)
        self.iteration = state.iter

    def load_weights(self, path: Path) -> None:
        """Like Caffe, load the layers that the file contains, by name, and reject other shapes."""
        weights = caffe_files.read_weights(path)
        for name in self.graph.find_mismatched_layers(weights):
            if name in weights:
                raise MscanError(f"{path}: layer {name!r} has other shapes than in {self.settings.net}")
        self.parameters.load_weights(weights)
