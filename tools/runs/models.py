"""Finds and loads a trained model: a finished run directory, a shipped model, or a single ``.caffemodel``."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from mscan.data_prep.errors import MscanError
from mscan.layers.recorded_net import find_conflicting_layer
from mscan.prototxt import nets
from mscan.prototxt.recipe import ARCHITECTURES, INPUT_HEIGHT, INPUT_WIDTH
from mscan.prototxt.schema import Message, NetParameter
from mscan.prototxt.text import render_prototxt
from mscan.tools.nets import caffe_files
from mscan.tools.nets.deploy import DeployNet, read_input_size
from mscan.tools.nets.derivation import derive_from_weights
from mscan.tools.progress import logger
from mscan.tools.runs.directory import RunDirectory
from mscan.tools.runs.settings import Settings

SHIPPED_DIRECTORY = Path(__file__).resolve().parents[2] / "models"
DEFAULT_MODEL = "market1501-fusion"


@dataclass(frozen=True)
class ModelLocation:
    """A model's files, and what can be read without parsing its weights."""

    name: str  # a shipped model's name, or else an absolute path
    weights_path: Path
    run: RunDirectory  # For a single .caffemodel, a directory that need not be a run.

    def compute_sha256(self) -> str:
        with self.weights_path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read_settings(self) -> Settings | None:
        return self.run.read_settings() if self.run.is_run() else None


@dataclass(frozen=True)
class Model(ModelLocation):
    """A model whose weights have been parsed, with the deploy net that they were trained for."""

    sha256: str
    deploy_net: DeployNet
    settings: Settings | None

    @property
    def architecture_name(self) -> str:
        return nets.get_model_name(self.deploy_net.message)

    @property
    def weights(self) -> caffe_files.Weights:
        return self.deploy_net.weights


def list_shipped_models() -> list[str]:
    return sorted(path.name for path in SHIPPED_DIRECTORY.glob("*") if RunDirectory(path).is_finished())


def _is_shipped_name(reference: str | Path) -> bool:
    """An existing path takes precedence over a shipped model of the same name."""
    return not Path(reference).exists() and str(reference) in list_shipped_models()


def model_exists(reference: str | Path) -> bool:
    return Path(reference).exists() or _is_shipped_name(reference)


def resolve_reference(reference: str | Path) -> Path:
    """Return the path of ``reference``, which is a path or a shipped model's name."""
    if not model_exists(reference):
        shipped_names = ", ".join(list_shipped_models()) or "none"
        raise MscanError(f"{reference} does not exist, and is not a shipped model (shipped: {shipped_names})")
    return SHIPPED_DIRECTORY / reference if _is_shipped_name(reference) else Path(reference)


def locate_model(reference: str | Path) -> ModelLocation:
    path = resolve_reference(reference)
    name = str(reference) if _is_shipped_name(reference) else str(path.absolute())
    if not path.is_dir():
        return ModelLocation(name, path, RunDirectory.from_weights_path(path))
    run = RunDirectory(path)
    if run.is_finished():
        return ModelLocation(name, run.weights_path, run)
    if run.is_run():
        raise MscanError(f"{path} is an unfinished run; repeat its `mscan train` command")
    raise MscanError(f"{path} has no {run.weights_path.name}")


def _select_deploy_net(location: ModelLocation, recorded_net: Message) -> tuple[str, Path]:
    """Return the prototxt of the net that was trained, and the file that it was read or derived from."""
    weights_path, deploy_path = location.weights_path, location.run.deploy_path
    has_layers = any(layer.type for layer in recorded_net.layer)
    if deploy_path.is_file():
        text = caffe_files.read_text(deploy_path)
        deploy_net = caffe_files.parse_prototxt(text, NetParameter, deploy_path, allow_unknown_fields=True)
        input_size = read_input_size(deploy_net, deploy_path)
        try:
            trained_text = derive_from_weights(recorded_net, weights_path, input_size)
        except MscanError:  # The weights do not determine a deploy net.
            return text, deploy_path
        trained_net = caffe_files.parse_prototxt(trained_text, NetParameter, weights_path)
        if layer_name := find_conflicting_layer(deploy_net, trained_net.layer):
            logger.warning(f"Ignoring {deploy_path}: layer {layer_name!r} differs from the one in {weights_path}.")
            return trained_text, weights_path
        return text, deploy_path
    if has_layers:
        return derive_from_weights(recorded_net, weights_path, (INPUT_HEIGHT, INPUT_WIDTH)), weights_path
    architecture_name = nets.get_model_name(recorded_net)
    if architecture_name not in ARCHITECTURES:
        raise MscanError(f"{weights_path} is truncated, or records no layers and has no deploy.prototxt beside it")
    recipe = nets.infer_recipe(architecture_name, [layer.name for layer in recorded_net.layer])
    return render_prototxt(nets.build_deploy_net(recipe)), weights_path


def load_model(reference: str | Path) -> Model:
    location = locate_model(reference)
    weights_path = location.weights_path
    if caffe_files.is_solver_state(weights_path):
        raise MscanError(f"{weights_path} is a solverstate; pass the .caffemodel of the same iteration")
    recorded_net = caffe_files.read_binary_message(weights_path, NetParameter)
    weights = caffe_files.decode_weights(recorded_net, weights_path)
    text, net_path = _select_deploy_net(location, recorded_net)
    deploy_net = DeployNet(location.name, text, weights, net_path, weights_path)
    if deploy_net.has_graph:
        deploy_net.graph.check_weights(weights, weights_path)
    return Model(
        name=location.name,
        weights_path=weights_path,
        run=location.run,
        sha256=location.compute_sha256(),
        deploy_net=deploy_net,
        settings=location.read_settings(),
    )
