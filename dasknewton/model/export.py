"""A fitted model as an ONNX graph from raw columns to predictions.

`dasknewton.encoding.onnx_inputs` describes the inputs. The outputs are `label` and `probabilities`, or `prediction`.
"""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from dasknewton import __version__
from dasknewton.encoding.onnx_graph import GraphBuilder
from dasknewton.encoding.onnx_inputs import create_graph
from dasknewton.kernels.losses import LINKS

if TYPE_CHECKING:
    from dasknewton.model import Model

MAX_WEIGHT_BYTES = 2**31 - 2**24  # A protocol buffer is limited to 2 GiB.
_ACTIVATION_OPERATORS = {"sigmoid": "Sigmoid", "logistic": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
_LABEL_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}


def to_onnx(model: Model) -> onnx.ModelProto:
    """Return the ONNX form of an estimator's `model_`. Its metadata holds the columns, labels and classes as JSON."""
    schema = model.schema
    if (byte_count := 4 * sum(member.grid.weight_count for member in model.members)) > MAX_WEIGHT_BYTES:
        raise ValueError(f"the weights must fit in the 2 GiB of an ONNX file, got {byte_count / 2**30:.1f} GiB")
    encoders = list(dict.fromkeys(member.preprocessor.encoder for member in model.members))
    graph, raw = create_graph(schema, encoders)
    inputs = {encoder: encoder.build_onnx_nodes(graph, raw) for encoder in encoders}
    terms, dtype = [], np.float64 if schema.classes is None else np.float32
    for member, weight in zip(model.members, model.member_weights):
        tensor = _build_layers(graph, inputs[member.preprocessor.encoder], member.read_layers(), member.activation)
        if transform := member.preprocessor.target_transform:
            tensor = transform.build_onnx_nodes(graph, tensor)
        terms.append(
            graph.add_node("Mul", graph.add_cast(_build_link(graph, model.link, tensor), dtype), dtype(weight))
        )
    predictions = graph.add_node("Sum", *terms)

    metadata: dict[str, Any] = {"columns": [column.name for column in schema.columns], "labels": list(schema.labels)}
    if schema.classes is not None:
        _add_classifier_outputs(graph, predictions, schema.classes)
        metadata["classes"] = schema.classes.tolist()
    else:
        _add_regressor_output(graph, predictions, model)
    result = graph.build_model(producer_name="dasknewton", producer_version=__version__)
    onnx.helper.set_model_props(result, {key: json.dumps(value, default=str) for key, value in metadata.items()})
    return result


def _build_layers(
    graph: GraphBuilder, tensor: str, layers: list[tuple[np.ndarray, np.ndarray]], activation: str
) -> str:
    """Return the last layer's outputs for the encoded inputs `tensor`."""
    for index, (weights, bias) in enumerate(layers):
        tensor = _build_activation(graph, activation, tensor) if index else tensor
        tensor = graph.add_node("Gemm", tensor, weights.astype(np.float32), bias.astype(np.float32))
    return tensor


def _build_activation(graph: GraphBuilder, activation: str, tensor: str) -> str:
    if activation == "silu":
        return graph.add_node("Mul", tensor, graph.add_node("Sigmoid", tensor))
    return graph.add_node(_ACTIVATION_OPERATORS[activation], tensor)


def _build_link(graph: GraphBuilder, link: str, outputs: str) -> str:
    """Return the probabilities or scaled targets for the last layer's `outputs`, as `LINKS[link]` computes them."""
    match link:
        case "logistic":
            return graph.add_node("Softmax", graph.add_node("Mul", outputs, np.array([0, 1], np.float32)), axis=1)
        case "softmax":
            return graph.add_node("Softmax", outputs, axis=1)
        case "shares":
            positive = graph.add_node("Max", outputs, np.float32(1e-7))
            return graph.add_node("Div", positive, graph.add_node("ReduceSum", positive, np.array([1], np.int64)))
        case "exp":
            upper_bound = LINKS[link](np.array([np.inf]))
            return graph.add_node("Min", graph.add_node("Exp", graph.add_cast(outputs, np.float64)), upper_bound)
        case "identity":
            return outputs
    raise ValueError(f"link must be one of {sorted(LINKS)} for ONNX export, got {link!r}")


def _add_classifier_outputs(graph: GraphBuilder, probabilities: str, classes: np.ndarray) -> None:
    dtype = _LABEL_DTYPES.get(classes.dtype.kind)
    labels = classes.astype(dtype) if dtype else classes.astype(str).astype(object)
    label = graph.add_node("Gather", labels, graph.add_node("ArgMax", probabilities, axis=1, keepdims=0))
    graph.add_output("label", label, labels.dtype)
    graph.add_output("probabilities", probabilities, np.float32, len(classes))


def _add_regressor_output(graph: GraphBuilder, scaled_targets: str, model: Model) -> None:
    deviations = graph.add_node(
        "Mul", graph.add_cast(scaled_targets, np.float64), np.float64(model.preprocessor.target_scale)
    )
    prediction = graph.add_node("Add", deviations, np.float64(model.preprocessor.target_shift))
    graph.add_output("prediction", prediction, np.float64, model.schema.n_targets)
