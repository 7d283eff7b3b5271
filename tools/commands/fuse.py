"""Write the weights that a bare `caffe train` of fusion starts from: the layers of body and part, with their
classifiers concatenated. `mscan train fusion` computes the same weights itself."""

import argparse
from pathlib import Path

from mscan.prototxt.recipe import ARCHITECTURES
from mscan.tools.commands import arguments

# The one architecture that starts from other models.
[_FUSED_MODEL] = [name for name, architecture in ARCHITECTURES.items() if architecture.source_models]
_SOURCE_MODELS = ARCHITECTURES[_FUSED_MODEL].source_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in _SOURCE_MODELS:
        help_text = f"a .caffemodel, a finished run directory, or market1501-{name}"
        parser.add_argument(name, metavar=name.upper(), help=help_text)
    parser.add_argument("--out", metavar="START.caffemodel", type=Path, required=True, help="the file to write")
    arguments.add_overwrite_option(parser)


def run_command(args: argparse.Namespace) -> None:
    from mscan.data_prep import files
    from mscan.tools.progress import logger
    from mscan.tools.runs.models import load_model
    from mscan.tools.training.start_weights import encode_fused_weights

    sources = [load_model(getattr(args, name)) for name in _SOURCE_MODELS]
    with files.create_output(args.out, args.overwrite, [source.weights_path for source in sources]) as temporary_path:
        temporary_path.write_bytes(encode_fused_weights(_FUSED_MODEL, sources))
    logger.info(f"Wrote {args.out}, for `caffe train -weights`.")
