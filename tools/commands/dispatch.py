"""Parses the command line, and imports and runs the one command that it names."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

COMMANDS = {
    "demo": "run the pipeline on synthetic images, in a few minutes",
    "search": "rank a directory of person crops, or saved features, for query images",
    "prepare": "convert a dataset's training images into an LMDB or HDF5 store",
    "train": "train, resume or fine-tune a model",
    "extract": "compute the features of a dataset or of a directory of images",
    "evaluate": "score a features file: CMC and mAP",
    "reproduce": "run every job that a table of the paper needs, and compare the scores",
    "verify": "recompute the paper's tables and claims from the shipped weights",
    "report": "write an HTML page about a run or a features file",
    "export": "write a model as an ONNX file",
    "caffe": "run the real caffe binary, with mscan's layers on its path",
    "fuse": "write fusion's initial weights, for a bare `caffe train`",
    "env": "print the shell settings for a bare `caffe` and for pycaffe scripts",
}


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _create_main_parser() -> argparse.ArgumentParser:
    command_list = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    parser = _OneLineErrorParser(
        prog="mscan",
        usage="mscan COMMAND [ARGUMENTS]",
        description=f"MSCAN person re-identification (Li et al., CVPR 2017) on Caffe.\n\ncommands:\n{command_list}",
        epilog="`mscan COMMAND --help` describes a command. Start with `mscan demo`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("command", metavar="COMMAND", nargs="?", choices=COMMANDS, help=argparse.SUPPRESS)
    return parser


def dispatch_command(argv: Sequence[str]) -> None:
    """Run the command ``argv[0]`` with the arguments ``argv[1:]`` in this process."""
    main_parser = _create_main_parser()
    main_args = main_parser.parse_args(argv[:1])
    if main_args.version:
        from importlib.metadata import version

        print(version("mscan-reid"))
        return
    if main_args.command is None:
        main_parser.print_help()
        return
    module = import_module(f"mscan.tools.commands.{main_args.command}")
    if main_args.command == "caffe":  # Caffe parses its own arguments.
        module.exec_caffe(argv[1:])
    parser = _OneLineErrorParser(prog=f"mscan {main_args.command}", description=module.__doc__)
    module.add_arguments(parser)
    module.run_command(parser.parse_args(argv[1:]))
