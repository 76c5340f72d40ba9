"""dasknewton export"""

from argparse import Namespace
from typing import Any

import onnx

from dasknewton.cli.shell import print_message
from dasknewton.cli.writers import open_output_file
from dasknewton.locations import redact_credentials
from dasknewton.model import load_model
from dasknewton.model.export import to_onnx
from dasknewton.outputs import check_output


def _describe_tensor(value: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [axis.dim_param or axis.dim_value for axis in tensor.shape.dim]
    return {"name": value.name, "type": onnx.TensorProto.DataType.Name(tensor.elem_type).lower(), "shape": shape}


def main(args: Namespace) -> dict[str, Any]:
    check_output(args.output, "file", inputs=[args.model], overwrite=args.force)
    onnx_model = to_onnx(load_model(args.model))
    with open_output_file(args.output, overwrite=args.force) as file:
        file.write(onnx_model.SerializeToString())
    inputs, outputs = ([*map(_describe_tensor, values)] for values in (onnx_model.graph.input, onnx_model.graph.output))
    for direction, tensors in (("input", inputs), ("output", outputs)):
        for tensor in tensors:
            print_message(f"{direction} {tensor['name']}: {tensor['type']} ({', '.join(map(str, tensor['shape']))})")
    print_message(f"wrote {args.output}")
    return {"output": redact_credentials(args.output), "inputs": inputs, "outputs": outputs}
