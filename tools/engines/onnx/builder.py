"""Accumulates the operators and constants of an ONNX graph."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class OnnxBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_operator(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append one operator and return its output's name. An input is a value's name or a numpy constant."""
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = output or f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
