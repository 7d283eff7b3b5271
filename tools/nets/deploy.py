"""A deploy net with its weights, and the layout of the rows that an embedder computes with it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mscan.data_prep.errors import MscanError
from mscan.prototxt.nets import FEATURE_BLOB, THETA_BLOBS
from mscan.prototxt.schema import TEST, Message, NetParameter
from mscan.tools.nets.caffe_files import Weights, parse_prototxt
from mscan.tools.nets.graph import Graph, build_graph, list_layer_messages

_THETA_LENGTH = 4  # (s_x, t_x, s_y, t_y) of Eq. 1


def read_input_size(net: Message, path: Path) -> tuple[int, int]:
    """Return (height, width) of the images that the deploy net ``net`` takes."""
    shapes = [list(shape.dim) for layer in list_layer_messages(net) for shape in layer.input_param.shape]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] != 3:
        raise MscanError(f"{path}: expected one input of shape [N, 3, height, width], found {shapes}")
    return shapes[0][2], shapes[0][3]


@dataclass(frozen=True)
class DeployNet:
    """All that an engine needs to compute features. The net is only parsed; each engine validates it.

    An embedder returns one row for each image: the blobs ``output_names``, concatenated. That is the feature,
    followed by theta of each latent part.
    """

    model_name: str  # for error messages
    text: str  # the prototxt, which may have fields of a Caffe fork
    weights: Weights
    net_path: Path  # the file that ``text`` was read or derived from
    weights_path: Path

    def __post_init__(self) -> None:
        if FEATURE_BLOB not in self.output_names:
            raise MscanError(f"{self.net_path} has no blob named {FEATURE_BLOB!r}")

    @cached_property
    def message(self) -> Message:
        return parse_prototxt(self.text, NetParameter, self.net_path, allow_unknown_fields=True)

    @cached_property
    def _graph_or_error(self) -> Graph | MscanError:
        try:
            return build_graph(parse_prototxt(self.text, NetParameter, self.net_path), TEST, str(self.net_path))
        except MscanError as error:
            return error

    @property
    def has_graph(self) -> bool:
        """Whether the PyTorch engine and the ONNX writer implement every layer and field."""
        return isinstance(self._graph_or_error, Graph)

    @property
    def graph(self) -> Graph:
        """Raises ``MscanError``, naming the layer and field, unless ``has_graph``."""
        if isinstance(self._graph_or_error, MscanError):
            raise self._graph_or_error
        return self._graph_or_error

    @property
    def input_size(self) -> tuple[int, int]:
        return read_input_size(self.message, self.net_path)

    @cached_property
    def output_names(self) -> list[str]:
        blob_names = {name for layer in self.message.layer for name in layer.top}
        return [name for name in (FEATURE_BLOB, *THETA_BLOBS) if name in blob_names]

    @property
    def part_count(self) -> int:
        """The number of latent parts."""
        return len(self.output_names) - 1

    def infer_row_length(self) -> int:
        """Return the length of a row according to ``graph``."""
        return sum(int(np.prod(self.graph.get_shape(name)[1:])) for name in self.output_names)

    def split_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split rows (N, row_length) into features (N, feature_length) and thetas (N, part_count, 4)."""
        features, thetas = np.hsplit(rows, [rows.shape[1] - _THETA_LENGTH * self.part_count])
        return features, thetas.reshape(len(rows), self.part_count, _THETA_LENGTH)
