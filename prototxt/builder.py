"""Appends layers to a net, with the paper's fillers and learning-rate multipliers."""

from __future__ import annotations

import json
from typing import Any

from mscan.prototxt.recipe import ARCHITECTURES, BIAS_LR_MULT, FILTER_COUNT, MSCAN_KERNEL_SIZES, Recipe
from mscan.prototxt.schema import NetParameter

XAVIER_FILLER = {"type": "xavier"}
NET_NAME_PREFIX = "mscan-"
_CAFFE_MOVING_AVERAGE_FRACTION = 0.999


class NetBuilder:
    """Each ``add_`` method returns the name of the blob that it produces."""

    def __init__(self, recipe: Recipe, training: bool) -> None:
        self.net = NetParameter(name=NET_NAME_PREFIX + recipe.model)
        self.recipe = recipe
        self.training = training
        self.architecture = ARCHITECTURES[recipe.model]

    def add_layer(
        self, name: str, layer_type: str, bottom: list[str], top: list[str] | None = None, **fields: Any
    ) -> str:
        layer = self.net.layer.add(name=name, type=layer_type, bottom=bottom, top=top or [name], **fields)
        return str(layer.top[0])

    def add_python_layer(
        self, name: str, class_path: str, bottom: list[str], parameters: dict[str, Any], **fields: Any
    ) -> str:
        module, _, class_name = f"mscan.layers.{class_path}".rpartition(".")
        python_param = {"module": module, "layer": class_name, "param_str": json.dumps(parameters)}
        return self.add_layer(name, "Python", bottom, python_param=python_param, **fields)

    def get_param_specs(self, lr_mult: float) -> list[dict[str, float]]:
        """Return the multipliers of a layer's weights and biases. Biases learn twice as fast, without decay."""
        if not self.training:
            return []
        return [{"lr_mult": lr_mult}, {"lr_mult": BIAS_LR_MULT * lr_mult, "decay_mult": 0}]

    def add_convolution(
        self, name: str, bottom: str, filter_count: int, kernel_size: int, dilation: int = 1, lr_mult: float = 1
    ) -> str:
        """Add a size-preserving convolution."""
        parameters = {
            "num_output": filter_count,
            "kernel_size": [kernel_size],
            "dilation": [dilation],
            "pad": [kernel_size // 2 * dilation],
            "weight_filler": XAVIER_FILLER,
        }
        param = self.get_param_specs(lr_mult)
        return self.add_layer(name, "Convolution", [bottom], param=param, convolution_param=parameters)

    def add_batch_norm(self, name: str, blob: str) -> str:
        """Add an in-place BatchNorm. Its statistics average at most a twentieth of the run, or they would be stale."""
        window = min(self.recipe.statistics_window, self.recipe.iterations / 20)
        fraction = max(0.5, round(1 - 1 / window, 4))
        parameters = None
        if self.training and fraction != _CAFFE_MOVING_AVERAGE_FRACTION:
            parameters = {"moving_average_fraction": fraction}
        return self.add_layer(name, "BatchNorm", [blob], [blob], batch_norm_param=parameters)

    def add_inner_product(
        self,
        name: str,
        bottom: str,
        size: int,
        lr_mult: float = 1,
        top: str = "",
        filler: dict[str, Any] = XAVIER_FILLER,
        has_bias: bool = True,
    ) -> str:
        parameters: dict[str, Any] = {"num_output": size, "weight_filler": filler}
        param = self.get_param_specs(lr_mult)
        if not has_bias:
            parameters["bias_term"] = False
            param = param[:1]
        return self.add_layer(
            name, "InnerProduct", [bottom], [top or name], param=param, inner_product_param=parameters
        )

    def add_dropout(self, name: str, blob: str, ratio: float) -> str:
        if ratio and self.training:
            self.add_layer(name, "Dropout", [blob], [blob], dropout_param={"dropout_ratio": ratio})
        return blob

    def add_feature_layer(self, name: str, bottom: str, size: int, top: str) -> str:
        """Add the last FC layer of a branch, followed by the recipe's BatchNorm and dropout."""
        blob = self.add_inner_product(name, bottom, size, top=top)
        if self.recipe.feature_norm:
            self.add_batch_norm(f"{name}_bn", blob)
        return self.add_dropout(f"{name}_drop", blob, self.recipe.dropout)

    def add_relu(self, name: str, blob: str) -> str:
        return self.add_layer(name, "ReLU", [blob], [blob])

    def add_max_pooling(self, name: str, bottom: str) -> str:
        return self.add_layer(name, "Pooling", [bottom], pooling_param={"pool": "MAX", "kernel_size": 2, "stride": 2})

    def add_mscan(self, trunk: str, bottom: str, lr_mult: float = 1, depth: int = len(MSCAN_KERNEL_SIZES)) -> str:
        """Add Table 1: a 5 x 5 convolution, then layers of 3 x 3 convolutions at dilations 1..k."""
        blob = bottom
        for index, kernel_size in enumerate(MSCAN_KERNEL_SIZES[:depth]):
            name = f"{trunk}/conv{index}"
            dilation_count = self.architecture.dilation_count if index else 1
            branches = []
            for dilation in range(1, dilation_count + 1):
                branch = name if dilation_count == 1 else f"{name}_d{dilation}"
                self.add_convolution(branch, blob, FILTER_COUNT, kernel_size, dilation, lr_mult)
                branches.append(self.add_batch_norm(f"{branch}_bn", branch))
            blob = name if dilation_count == 1 else self.add_layer(name, "Concat", branches)
            self.add_relu(f"{trunk}/relu{index}", blob)
            blob = self.add_max_pooling(f"{trunk}/pool{index}", blob)
        return blob
