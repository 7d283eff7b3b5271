"""Training at batch 64, data loading included. Every contender runs in its own process."""

import re
import statistics
import subprocess
import sys
from dataclasses import replace

from mscan.data_prep.store import open_store
from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe
from mscan.prototxt.solvers import build_solver
from mscan.prototxt.text import render_prototxt
from mscan.tools.engines.caffe.discovery import find_caffe
from mscan.tools.engines.choice import Engine
from mscan.tools.engines.pytorch.devices import has_cpu_bf16
from mscan.tools.tables import format_table
from mscan.tools.training.driver import build_engine_command

MODELS = ("body", "fusion")


def write_net_and_solver(work_directory, model, iterations, display_interval=1):
    recipe = Recipe(model, iterations, rate=0.001)
    store = replace(open_store(work_directory / "store").info, validation_image_count=0)
    solver = build_solver(recipe, store, "net", model)
    solver.display = display_interval
    solver.snapshot = 0
    (work_directory / "net").write_text(render_prototxt(nets.build_training_net(recipe, store)))
    (work_directory / "solver").write_text(render_prototxt(solver))


def run_for_log(argv, work_directory, environment):
    return subprocess.run(
        argv, cwd=work_directory, env=environment, stderr=subprocess.PIPE, text=True, check=True
    ).stderr


def measure_engine(work_directory, model, engine):
    """Return seconds per iteration: the median that the engine logs in the second half of a short run."""
    display_interval = 1 if engine.device == "cpu" else 50
    sample_count = 30 if engine == Engine("torch", "cpu", engine.precision) else 8
    write_net_and_solver(work_directory, model, sample_count * display_interval, display_interval)
    command = build_engine_command(engine)
    log = run_for_log([*command.argv, "-solver", "solver"], work_directory, command.environment)
    speeds = [float(speed) for speed in re.findall(r"\((\S+) iter/s", log)]
    return 1 / statistics.median(speeds[len(speeds) // 2 :])


def measure_port(work_directory, *arguments):
    argv = [sys.executable, "-m", "tests.benchmarks.plain_port", work_directory / "store", *arguments]
    return float(subprocess.check_output(argv))


def format_row(label, peer_seconds, engine_seconds, decimal_count):
    durations = [f"{1000 * seconds:,.{decimal_count}f}" for seconds in (*peer_seconds, engine_seconds)]
    return [label, *durations, *(f"{seconds / engine_seconds:.1f}x" for seconds in peer_seconds)]


def compare_on_cpu(work_directory):
    precisions = ("fp32", "bf16") if has_cpu_bf16() else ("fp32",)
    rows = []
    for model in MODELS:
        caffe_seconds = measure_engine(work_directory, model, Engine("caffe", "cpu"))
        for precision in precisions:
            port_seconds = measure_port(work_directory, model, "cpu", precision)
            engine_seconds = measure_engine(work_directory, model, Engine("torch", "cpu", precision))
            rows.append(format_row(f"{model} {precision}", [caffe_seconds, port_seconds], engine_seconds, 0))
    return format_table(["ms per iteration", "caffe train", "plain port", "torch engine", "vs Caffe", "vs port"], rows)


def compare_on_gpu(work_directory, device):
    """The peer is the port under torch.compile with CUDA graphs."""
    rows = []
    for model in MODELS:
        port_seconds = measure_port(work_directory, model, device, "bf16", "reduce-overhead")
        engine_seconds = measure_engine(work_directory, model, Engine("torch", device, "bf16"))
        rows.append(format_row(f"{model} bf16", [port_seconds], engine_seconds, 2))
    return format_table(["ms per iteration", "compiled port", "torch engine", "vs port"], rows)


def run_benchmark(work_directory, device):
    return compare_on_cpu(work_directory) if device == "cpu" else compare_on_gpu(work_directory, device)


def profile_python_layers(work_directory, device):
    """Return the share of the Python layers in `caffe time` of the fusion net."""
    write_net_and_solver(work_directory, "fusion", 1)
    caffe = find_caffe()
    argv = [caffe.binary, "time", "-model", "net", "-iterations", "2"]
    log = run_for_log(argv, work_directory, caffe.get_environment())
    layer_names = set(re.findall(r'name: "(\S+)"\s+type: "Python"', (work_directory / "net").read_text()))
    timings = re.findall(r"(\S+)\t(?:for|back)ward: (\S+) ms", log)
    python_ms = sum(float(duration) for name, duration in timings if name in layer_names)
    total_ms = float(re.search(r"Average Forward-Backward: (\S+) ms", log)[1])
    return f"{len(layer_names)} Python layers take {python_ms:.0f} of {total_ms:,.0f} ms: {python_ms / total_ms:.1%}"
