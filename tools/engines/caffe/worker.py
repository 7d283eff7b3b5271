"""Runs a deploy net under pycaffe, in Caffe's own interpreter. It reads pixels from stdin and writes rows to stdout.

Arguments: the deploy net, the weights, the GPU index or -1, and the names of the output blobs. A request is a
little-endian uint32 count, then that many uint8 BGR images. The response is a uint32 size in bytes, then one
float32 row for each image.
"""

from __future__ import annotations

import os
import sys

import numpy as np

from mscan.layers.forward import check_weights, compute_outputs, get_input_shape, load_net


def serve_requests(deploy_path: str, weights_path: str, gpu_argument: str, *output_names: str) -> None:
    requests = sys.stdin.buffer
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Keep anything that Caffe prints out of the responses.
    uses_gpu = int(gpu_argument) >= 0
    net = load_net(deploy_path, weights_path, int(gpu_argument) if uses_gpu else None)
    check_weights(net, weights_path)
    image_shape = get_input_shape(net)
    while image_count := int.from_bytes(requests.read(4), "little"):
        request = requests.read(image_count * int(np.prod(image_shape)))
        pixels = np.frombuffer(request, np.uint8).reshape(image_count, *image_shape)
        outputs = compute_outputs(net, pixels, output_names, batch_size=image_count if uses_gpu else 1)
        rows = np.hstack(outputs).tobytes()
        responses.write(len(rows).to_bytes(4, "little") + rows)
        responses.flush()


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
