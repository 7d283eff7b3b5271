"""Extraction from JPEG files, in images per second, after start-up and warm-up.

Each method runs in its own process: python -m tests.benchmarks.extraction METHOD RUN IMAGE_DIRECTORY IMAGE_COUNT
The method "pycaffe" runs in Caffe's interpreter, so this module must work on Python 3.8.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from mscan.layers.preprocessing import preprocess_pixels
from mscan.prototxt.recipe import ARCHITECTURES, INPUT_HEIGHT, INPUT_WIDTH

BATCH_SIZE = 64
# The image count is the product of these two, so that each measurement takes a similar time.
MODEL_IMAGE_COUNTS = {"body": 256, "fusion": 64}
METHOD_MULTIPLIERS = {"pycaffe": 2, "onnx": 8, "caffe fp32": 4, "torch fp32": 8, "torch bf16": 16}
BASELINES = ("pycaffe", "onnx")


def create_plain_loop(forward):
    """Return the loop that a user would write around ``forward(batch)``."""
    import cv2

    def load_pixels(path):
        with Image.open(path) as image:
            return cv2.resize(np.asarray(image), (INPUT_WIDTH, INPUT_HEIGHT)).transpose(2, 0, 1)[::-1]

    def extract_features(paths):
        for start_index in range(0, len(paths), BATCH_SIZE):
            pixels = np.stack([load_pixels(path) for path in paths[start_index : start_index + BATCH_SIZE]])
            forward(preprocess_pixels(pixels))

    return extract_features


def create_pycaffe_loop(run):
    import caffe

    net = caffe.Net(f"{run}/deploy.prototxt", caffe.TEST, weights=f"{run}/model.caffemodel")
    net.blobs["data"].reshape(BATCH_SIZE, 3, INPUT_HEIGHT, INPUT_WIDTH)
    return create_plain_loop(lambda batch: net.forward(data=batch))


def create_onnx_loop(run):
    import onnx
    import onnxruntime

    # Cut off the exported preprocessing, which would slow ONNX Runtime down.
    model = onnx.shape_inference.infer_shapes(onnx.load(f"{run}/model.onnx"))
    net = onnx.utils.Extractor(model).extract_model(["data@data"], ["feature"])
    session = onnxruntime.InferenceSession(net.SerializeToString())
    return create_plain_loop(lambda batch: session.run(None, {"data@data": batch}))


def create_extraction_function(method, run):
    if method == "pycaffe":
        return create_pycaffe_loop(run)
    if method == "onnx":
        return create_onnx_loop(run)
    from mscan.tools.api import Extractor
    from mscan.tools.engines.memory import retain_freed_memory

    retain_freed_memory()  # as `mscan extract` does
    engine, precision = method.split()
    return Extractor(run, engine, "cpu", precision).features


def measure_throughput(method, run, image_directory, image_count):
    extract_features = create_extraction_function(method, run)
    paths = (sorted(Path(image_directory).iterdir()) * 8)[: int(image_count)]
    extract_features(paths[: max(BATCH_SIZE, len(paths) // 4)])
    start_time = time.perf_counter()
    extract_features(paths)
    return len(paths) / (time.perf_counter() - start_time)


def measure_in_subprocess(method, run, image_directory, image_count):
    from mscan.tools.engines.caffe.discovery import find_caffe

    python, environment = sys.executable, None
    if method == "pycaffe":
        caffe = find_caffe()
        python, environment = caffe.python, caffe.get_environment()
    command = [python, "-m", __name__, method, run, image_directory, str(image_count)]
    return float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def create_models(work_directory):
    from mscan.tools.cli import main

    for model in ("body", "part", "fusion"):
        run = work_directory / model
        options = ["--iterations", "1", "--batch-size", "2"]
        if ARCHITECTURES[model].source_models:
            options += ["--weights", *(str(work_directory / name) for name in ARCHITECTURES[model].source_models)]
        main(["train", model, str(work_directory / "store"), "--out", str(run), *options])
        main(["export", str(run), "--out", str(run / "model.onnx")])


def run_benchmark(work_directory, device):
    """Return a Markdown table. Extraction is always measured on the CPU, whatever ``device`` is."""
    from mscan.tools.engines.pytorch.devices import has_cpu_bf16
    from mscan.tools.tables import format_table

    create_models(work_directory)
    image_directory = work_directory / "market/bounding_box_train"
    rows = []
    for model, image_count in MODEL_IMAGE_COUNTS.items():
        rates = {
            method: measure_in_subprocess(method, work_directory / model, image_directory, multiplier * image_count)
            for method, multiplier in METHOD_MULTIPLIERS.items()
            if has_cpu_bf16() or not method.endswith("bf16")
        }
        for method in rates:
            if method not in BASELINES:
                rate_cells = [f"{rates[name]:,.0f}" for name in (*BASELINES, method)]
                ratio_cells = [f"{rates[method] / rates[baseline]:.1f}x" for baseline in BASELINES]
                rows.append([f"{model}, {method}", *rate_cells, *ratio_cells])
    header = ["images per second", "pycaffe loop", "ONNX Runtime", "mscan", "vs pycaffe", "vs ONNX Runtime"]
    return format_table(header, rows)


if __name__ == "__main__":
    print(measure_throughput(*sys.argv[1:]))
