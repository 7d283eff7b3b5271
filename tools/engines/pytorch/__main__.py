"""The process that ``mscan train --engine torch`` starts in place of ``caffe train``.

It takes the same arguments, handles the same signals and logs the same lines, so one driver serves both.
"""

import argparse
import signal
import sys
from pathlib import Path

import torch

from mscan.data_prep.errors import MscanError
from mscan.tools.engines.memory import retain_freed_memory
from mscan.tools.engines.pytorch import devices
from mscan.tools.engines.pytorch.log import LossLogger, log_validation, write_log
from mscan.tools.engines.pytorch.solver import Solver


def run_training(solver: Solver, pending_signals: list[int]) -> None:
    """Train until ``max_iter`` or SIGINT. Any signal in ``pending_signals`` causes a snapshot."""
    settings = solver.settings
    loss_logger = LossLogger(solver)

    def is_due(interval: int) -> bool:
        return interval > 0 and solver.iteration % interval == 0

    write_log(f"Solving {solver.graph.name}")
    if is_due(settings.test_interval) and settings.test_initialization:
        log_validation(solver)
    is_stopping = False
    while solver.iteration < settings.max_iter and not is_stopping:
        should_display = is_due(settings.display)
        loss_logger.record_step(solver.run_step(), should_display)
        signals = [pending_signals.pop() for _ in range(len(pending_signals))]
        is_stopping = signal.SIGINT in signals
        if signals or is_due(settings.snapshot) or solver.iteration == settings.max_iter:
            loss_logger.flush()
            write_log(f"Snapshotting to binary proto file {solver.write_snapshot()}")
        if is_due(settings.test_interval) and not is_stopping:
            loss_logger.flush()
            log_validation(solver)
    write_log("Optimization stopped early." if is_stopping else "Optimization Done.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-solver", type=Path, required=True)
    parser.add_argument("-snapshot", type=Path)
    parser.add_argument("-weights", type=Path)
    parser.add_argument("-device", default="auto")
    parser.add_argument("-precision", default="fp32", choices=devices.DTYPES)
    args = parser.parse_args()
    pending_signals: list[int] = []
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: pending_signals.append(number))
    retain_freed_memory()
    torch.set_flush_denormal(True)  # Weight decay drives unused filters to denormals, which are slow on a CPU.
    try:
        device, dtype = devices.select_device(args.device, args.precision)
        with devices.report_out_of_memory(device):
            write_log(f"Using PyTorch {torch.__version__} on {device} in {args.precision}")
            solver = Solver(args.solver, device, dtype)
            if args.snapshot:
                solver.restore_snapshot(args.snapshot)
            elif args.weights:
                solver.load_weights(args.weights)
            run_training(solver, pending_signals)
    except MscanError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
