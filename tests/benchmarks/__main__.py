"""python -m tests.benchmarks [train] [layers] [extract] [evaluate] [protocols] [--device cuda]"""

import argparse
import tempfile
from pathlib import Path

from mscan.data_prep import synthetic
from mscan.data_prep.parallel import get_cpu_count
from mscan.tools import cli
from tests.benchmarks import evaluation, extraction, protocols, training

BENCHMARKS = {
    "train": training.run_benchmark,
    "layers": training.profile_python_layers,
    "extract": extraction.run_benchmark,
    "evaluate": evaluation.run_benchmark,
    "protocols": protocols.run_benchmark,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
parser.add_argument("--device", default="cpu", help="with cuda, only the PyTorch contenders are trained")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary_directory:
    work_directory = Path(temporary_directory)
    market = work_directory / "market"
    synthetic.write_market(market, train_identity_count=100, test_identity_count=4, images_per_camera=4)
    cli.main(["prepare", "market1501", str(market), "--out", str(work_directory / "store")])
    for name in args.names:
        print(f"\n{name}, on {get_cpu_count()} cores\n{BENCHMARKS[name](work_directory, args.device)}", flush=True)
