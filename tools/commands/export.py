"""Write a model as an ONNX file that includes the preprocessing. Its input `images` is uint8 RGB (batch, height,
width, 3), with the first three sizes free. Its outputs are `feature` and, for latent parts, `theta1` to `theta3`."""

import argparse
from pathlib import Path

from mscan.tools.commands import arguments
from mscan.tools.engines.choice import require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("--out", metavar="MODEL.onnx", type=Path, required=True, help="the file to write")
    arguments.add_overwrite_option(parser)


def run_command(args: argparse.Namespace) -> None:
    require_extra("onnx", "export", "onnx")
    from mscan.data_prep import files
    from mscan.tools.engines.onnx.writer import build_onnx_model
    from mscan.tools.progress import logger
    from mscan.tools.runs.models import load_model

    model = load_model(args.model)
    net = model.deploy_net
    with files.create_output(args.out, args.overwrite, [model.weights_path]) as temporary_path:
        temporary_path.write_bytes(build_onnx_model(net.graph, net.weights, net.output_names).SerializeToString())
    logger.info(f"Wrote {args.out}: images -> {', '.join(net.output_names)}.")
