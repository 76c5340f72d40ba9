"""A builder of ONNX graphs. Only code that exports a model imports this module, and with it `onnx`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET_VERSIONS = {"": 20, "ai.onnx.ml": 3}
IR_VERSION = 9


class GraphBuilder:
    """Collects nodes. An operand is the name of a tensor, or an array that becomes a constant."""

    def __init__(self, input_names: Iterable[str] = ()) -> None:
        """`input_names` are reserved: no generated name equals one of them."""
        self._used_names = set(input_names)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: DTypeLike, width: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _get_tensor_type(dtype), ["rows", width]))
        return name

    def add_output(self, name: str, tensor: str, dtype: DTypeLike, *shape: int) -> None:
        """Declare an output of shape (rows, *shape). Underscores are appended to `name` if an input has that name."""
        name = self._reserve_name(name)
        self._outputs.append(helper.make_tensor_value_info(name, _get_tensor_type(dtype), ["rows", *shape]))
        self._nodes.append(helper.make_node("Identity", [tensor], [name]))

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self.add_node_with_outputs(operator, 1, *operands, **attributes)[0]

    def add_node_with_outputs(self, operator: str, output_count: int, *operands: Any, **attributes: Any) -> list[str]:
        names = [self._reserve_name(f"{operator}{len(self._nodes)}") for _ in range(output_count)]
        self._nodes.append(helper.make_node(operator, [*map(self._add_operand, operands)], names, **attributes))
        return names

    def add_cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", tensor, to=_get_tensor_type(dtype))

    def select_columns(self, matrix: str, columns: np.ndarray) -> str:
        return self.add_node("Gather", matrix, columns.astype(np.int64), axis=1)

    def replace_nan(self, tensor: str, replacement: Any) -> str:
        return self.add_node("Where", self.add_node("IsNaN", tensor), replacement, tensor)

    def build_model(self, **attributes: Any) -> onnx.ModelProto:
        return helper.make_model(
            helper.make_graph(self._nodes, "dasknewton", self._inputs, self._outputs, self._constants),
            opset_imports=[helper.make_opsetid(*entry) for entry in OPSET_VERSIONS.items()],
            ir_version=IR_VERSION,
            **attributes,
        )

    def _reserve_name(self, name: str) -> str:
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def _add_operand(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        name = self._reserve_name(f"constant{len(self._constants)}")
        self._constants.append(numpy_helper.from_array(np.asarray(operand), name))
        return name


def _get_tensor_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
