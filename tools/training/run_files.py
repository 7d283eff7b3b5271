"""Generates the files of a new run directory, and updates those of an existing one."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mscan.data_prep import files
from mscan.data_prep.errors import MscanError
from mscan.data_prep.store import Store
from mscan.layers.recorded_net import find_conflicting_layer
from mscan.layers.records import get_lmdb_path
from mscan.layers.solver_checks import check_classifier_size
from mscan.prototxt import nets
from mscan.prototxt.recipe import Recipe, StoreInfo
from mscan.prototxt.schema import TRAIN, Message, NetParameter
from mscan.prototxt.solvers import build_solver
from mscan.prototxt.text import render_prototxt
from mscan.tools.nets import caffe_files
from mscan.tools.nets.derivation import derive_from_text
from mscan.tools.nets.graph import is_in_phase
from mscan.tools.nets.source_text import list_layers, replace_string, set_field
from mscan.tools.runs.directory import SNAPSHOT_PREFIX, RunDirectory
from mscan.tools.runs.settings import Settings


def _check_still_empty(path: Path, *_: object) -> None:
    if not files.is_missing_or_empty(path):
        raise MscanError(f"--out {path} was created by another process in the meantime")


def generate_texts(run: RunDirectory, recipe: Recipe, store: Store, pretrained: bool) -> tuple[str, str]:
    """Return the net and the solver of a built-in model."""
    net = nets.build_training_net(recipe, store.info, pretrained)
    solver = build_solver(recipe, store.info, run.net_path.name, SNAPSHOT_PREFIX.as_posix())
    return render_prototxt(net), render_prototxt(solver)


def create_run(
    run: RunDirectory, settings: Settings, net_text: str, solver_text: str, deploy_text: str, start_weights: bytes
) -> None:
    """Write the nets, the solver, the settings and any initial weights, atomically."""
    with files.create_output(run.path, check_path=_check_still_empty) as temporary_path:
        temporary_path.mkdir()
        new_run = RunDirectory(temporary_path)
        new_run.net_path.write_text(net_text, encoding="utf-8")
        new_run.solver_path.write_text(solver_text, encoding="utf-8")
        new_run.deploy_path.write_text(deploy_text, encoding="utf-8")
        if start_weights:
            new_run.start_weights_path.write_bytes(start_weights)
        settings.write_file(new_run.settings_path)


def set_solver_fields(run: RunDirectory, **values: int) -> None:
    """Set fields of the run's solver. This also removes a byte order mark, which Caffe cannot parse."""
    text = caffe_files.read_text(run.solver_path)
    for name, value in values.items():
        text = set_field(text, name, value)
    _update_file(run.solver_path, text)


def _update_file(path: Path, text: str) -> None:
    if path.read_bytes() != text.encode():
        files.write_bytes(path, text.encode())


def _read_data_config(layer: Message, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(layer.python_param.param_str))
    except (ValueError, TypeError) as error:
        raise MscanError(f"{path}: layer {layer.name!r}: param_str is not a JSON object ({error})") from error


def bind_store(text: str, path: Path, store: StoreInfo) -> str:
    """Point the data layers of the net ``text`` at ``store``, and check that its classifier fits."""
    net = caffe_files.parse_prototxt(text, NetParameter, path, allow_unknown_fields=True)
    for layer, block in list_layers(text):
        if layer.python_param.layer == "ShuffledData":
            config = _read_data_config(layer, path)
            config = {name: value for name, value in config.items() if name != "split"} | {"store": store.path}
            if store.split:
                config["split"] = store.split
            text = text.replace(block, replace_string(block, "param_str", json.dumps(config)))
        elif layer.type == "Data" and layer.data_param.HasField("source"):
            subset = "train" if is_in_phase(layer, TRAIN) else "val"
            source = get_lmdb_path(Path(store.path), subset)
            if not source.is_dir():
                raise MscanError(f"{path}: layer {layer.name!r}: source: a Data layer needs {source}")
            text = text.replace(block, replace_string(block, "source", str(source)))
        else:
            continue
        try:
            check_classifier_size(net, layer.top[-1], store.class_count)
        except ValueError as error:
            raise MscanError(f"{path}: {error}") from error
    return text


def update_nets(run: RunDirectory, store: Store) -> None:
    """Follow a store that has moved, and derive the deploy net again if the training net was edited."""
    text = bind_store(caffe_files.read_text(run.net_path), run.net_path, store.info)
    deploy_text = derive_from_text(text, run.net_path, store.image_size)
    _update_file(run.net_path, text)
    trained_net = caffe_files.parse_prototxt(deploy_text, NetParameter, run.net_path, allow_unknown_fields=True)
    deploy_net = caffe_files.read_prototxt(run.deploy_path, NetParameter, allow_unknown_fields=True)
    if find_conflicting_layer(deploy_net, trained_net.layer) or find_conflicting_layer(trained_net, deploy_net.layer):
        _update_file(run.deploy_path, deploy_text)


def apply_run_values(recipe: Recipe, solver: Message, net: Message, net_path: Path) -> Recipe:
    """Return ``recipe`` with the values that ``solver`` and ``net`` contain."""
    is_linear = solver.lr_policy == "poly" and solver.power == 1
    values: dict[str, Any] = {
        "iterations": solver.max_iter,
        "rate_policy": "linear" if is_linear else solver.lr_policy,
        "step": solver.stepsize or recipe.step,
        "seed": solver.random_seed,
    }
    floats = {"rate": solver.base_lr, "weight_decay": solver.weight_decay, "dropout": 0.0}
    for layer in net.layer:
        if not is_in_phase(layer, TRAIN):
            continue
        if layer.python_param.layer == "ShuffledData":
            config = _read_data_config(layer, net_path)
            values["batch_size"] = config.get("batch_size", 0)
            values |= {name: config.get(name, 0.0) for name in ("shift", "zoom", "erase", "jitter")}
        elif layer.type in ("Data", "ImageData"):
            values["batch_size"] = layer.data_param.batch_size or layer.image_data_param.batch_size
        elif layer.type == "Dropout":  # The last one is the feature's.
            is_localisation = layer.name == "fc_loc_drop"
            floats["dropout"] = 0.0 if is_localisation else layer.dropout_param.dropout_ratio
    for name, value in floats.items():
        if np.float32(getattr(recipe, name)) != np.float32(value):  # Caffe's fields are float32.
            values[name] = float(str(np.float32(value)))
    return replace(recipe, **values)
