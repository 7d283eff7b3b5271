"""Computes features with real Caffe: one single-threaded pycaffe process for each core, or one on the GPU."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.prototxt.schema import NetParameter
from mscan.prototxt.text import render_prototxt
from mscan.tools.engines.caffe.discovery import find_caffe
from mscan.tools.engines.processes import GLOG_VARIABLES, describe_failure
from mscan.tools.nets.caffe_files import encode_weights
from mscan.tools.nets.deploy import DeployNet
from mscan.tools.nets.folding import fold_batch_norms

_WORKER_MODULE = "mscan.tools.engines.caffe.worker"
_WORKER_VARIABLES = {
    **GLOG_VARIABLES,
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_NET_FILE, _WEIGHTS_FILE, _LOG_FILE = "deploy.prototxt", "model.caffemodel", "workers.log"


class CaffeEmbedder:
    """A pool of pycaffe workers. ``compute_rows`` is thread-safe, and starts a worker if none is idle."""

    def __init__(self, net: DeployNet, device_name: str, cpu_count: int) -> None:
        self.net = net
        self._caffe = find_caffe()
        self._gpu_index = self._caffe.select_gpu(device_name)
        self.thread_count = cpu_count if self._gpu_index is None else 1
        self.batch_size = 16 if self._gpu_index is None else 64
        self._workers: list[subprocess.Popen[bytes]] = []
        self._idle_workers: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="mscan-")
        self._directory = Path(self._temporary_directory.name)
        self._write_model_files()
        try:
            self.row_length = net.infer_row_length() if net.has_graph else self._measure_row_length()
        except BaseException:
            self.close()
            raise

    def _write_model_files(self) -> None:
        """Fold BatchNorm where the graph is known. Any other net reaches Caffe as it was written."""
        net = self.net
        if net.has_graph:
            layers = NetParameter(name=net.message.name, layer=net.graph.messages)
            message, weights = fold_batch_norms(layers, net.graph, net.weights, net.output_names)
            text, weights_bytes = render_prototxt(message), encode_weights(message.name, weights)
        else:
            text, weights_bytes = net.text, net.weights_path.read_bytes()
        (self._directory / _NET_FILE).write_text(text, encoding="utf-8")
        (self._directory / _WEIGHTS_FILE).write_bytes(weights_bytes)

    def _measure_row_length(self) -> int:
        return int(self.compute_rows(np.zeros((1, 3, *self.net.input_size), np.uint8)).shape[1])

    def _start_worker(self) -> subprocess.Popen[bytes]:
        gpu_argument = str(-1 if self._gpu_index is None else self._gpu_index)
        worker_arguments = [_NET_FILE, _WEIGHTS_FILE, gpu_argument, *self.net.output_names]
        with (self._directory / _LOG_FILE).open("ab") as log_file:
            worker = subprocess.Popen(
                [self._caffe.python, "-m", _WORKER_MODULE, *worker_arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=self._directory,
                env={**self._caffe.get_environment(), **_WORKER_VARIABLES},
                start_new_session=True,  # Only the parent gets Ctrl-C. A worker exits at the end of its input.
            )
        self._workers.append(worker)
        return worker

    def _describe_worker_failure(self, worker: subprocess.Popen[bytes]) -> str:
        exit_status = worker.wait()
        log_text = (self._directory / _LOG_FILE).read_text(encoding="utf-8", errors="replace")
        return describe_failure(log_text.splitlines(), exit_status)

    def compute_rows(self, pixels: np.ndarray) -> np.ndarray:
        try:
            worker = self._idle_workers.get_nowait()
        except Empty:
            worker = self._start_worker()
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):  # A dead worker is detected below, by its short response.
            worker.stdin.write(len(pixels).to_bytes(4, "little") + pixels.tobytes())
            worker.stdin.flush()
        expected_size = int.from_bytes(worker.stdout.read(4), "little")
        response = worker.stdout.read(expected_size)
        if not response or len(response) < expected_size:
            cause = self._describe_worker_failure(worker)
            raise MscanError(f"pycaffe under {self._caffe.python} failed on {self.net.net_path}: {cause}")
        self._idle_workers.put(worker)
        return np.frombuffer(response, np.float32).reshape(len(pixels), -1)

    def close(self) -> None:
        while self._workers:
            with suppress(BrokenPipeError), self._workers.pop() as worker:
                worker.kill()
        self._temporary_directory.cleanup()
