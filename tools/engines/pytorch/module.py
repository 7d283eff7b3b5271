"""A deploy net as an ordinary ``torch.nn.Module``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mscan.tools.engines.pytorch.interpreter import Interpreter
from mscan.tools.nets.caffe_files import Weights
from mscan.tools.nets.graph import Graph
from mscan.tools.nets.layer_types import BatchNorm, Layer, ThetaBias


class LayerBlobs(nn.Module):
    """The blobs of one layer: ``weight`` and ``bias`` as parameters, or BatchNorm's sums as buffers."""

    def __init__(self, layer: Layer, weights: Weights) -> None:
        super().__init__()
        tensors = [torch.tensor(array) for array in weights[layer.name]]
        if isinstance(layer, BatchNorm):
            for name, tensor in zip(("mean_sum", "variance_sum", "counter"), tensors, strict=True):
                self.register_buffer(name, tensor)
        else:
            names = ("bias",) if isinstance(layer, ThetaBias) else ("weight", "bias")
            for name, tensor in zip(names, tensors, strict=False):
                self.register_parameter(name, nn.Parameter(tensor))
        self._names = list(self.state_dict())

    def get_blobs(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]


class NetModule(nn.Module):
    """Maps preprocessed images, float BGR (N, 3, H, W), to the first of ``output_names``.

    In training mode, BatchNorm uses batch statistics and updates its sums as Caffe does.
    """

    def __init__(self, graph: Graph, weights: Weights, output_names: Sequence[str]) -> None:
        super().__init__()
        self._graph = graph
        self._output_names = list(output_names)
        blob_shapes = graph.get_blob_shapes()
        # PyTorch forbids a dot in a module's name.
        self._keys = {layer: layer.name.replace(".", "%2E") for layer in graph.layers if layer.name in blob_shapes}
        self.layers = nn.ModuleDict()
        for layer, key in self._keys.items():
            self.layers._modules[key] = LayerBlobs(layer, weights)  # Unlike add_module, this allows a layer "values".

    def compute_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Return ``feature`` (N, F), and ``theta1`` to ``theta3`` (N, 4) if the net has latent parts."""
        if images.ndim != 4 or images.shape[1:] != self._graph.input_shape or not images.is_floating_point():
            expected = f"preprocessed float images of shape (N, {', '.join(map(str, self._graph.input_shape))})"
            raise ValueError(f"expected {expected}, found {images.dtype} {tuple(images.shape)}")
        blobs = {layer.name: self._get_blobs(key) for layer, key in self._keys.items()}
        interpreter = Interpreter(self._graph, blobs, self._output_names, images.dtype, self.training, passes=())
        outputs = interpreter.forward([images])
        for layer in self._keys:
            if isinstance(layer, BatchNorm) and self.training:
                terms = (*interpreter.operations.statistics[layer.name], 1)
                for blob, term in zip(blobs[layer.name], terms, strict=True):
                    blob.mul_(layer.moving_average_fraction).add_(term)
        return {name: output.flatten(1) for name, output in zip(self._output_names, outputs, strict=True)}

    def _get_blobs(self, key: str) -> list[Tensor]:
        module = self.layers[key]
        assert isinstance(module, LayerBlobs)
        return module.get_blobs()

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_outputs(images)[self._output_names[0]]
