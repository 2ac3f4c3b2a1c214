"""Giving a single-image ONNX graph a batch axis of any size."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def add_batch_axis(model: Any, lengths: Sequence[int], counted_outputs: Sequence[str]) -> None:
    """Wrap `model.graph` in a loop over the (N, H, W, 3) input "images", in place.

    Args:
        lengths: for each output, the length to which its first axis is padded with zeros.
        counted_outputs: those whose lengths before padding become the (N, 2) output "counts".
    """
    from onnx import TensorProto, helper, numpy_helper

    graph, names = model.graph, [output.name for output in model.graph.output]
    for node in graph.node:  # the outer graph takes over the output names
        for values in node.input, node.output:
            values[:] = [f"{name}/row" if name in names else name for name in values]
    nodes = [helper.make_node("Gather", ["images", "index"], ["image"]), *graph.node]
    constants, outputs = list(graph.initializer), []

    def add_node(operator: str, *inputs: str | list[int], **attributes: Any) -> str:
        input_names = []
        for value in inputs:
            if not isinstance(value, str):
                constants.append(
                    numpy_helper.from_array(np.array(value, np.int64), f"batch/c{len(constants)}")
                )
            input_names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(
            helper.make_node(operator, input_names, [f"batch/n{len(nodes)}"], **attributes)
        )
        return nodes[-1].output[0]

    counts = {name: add_node("Shape", f"{name}/row", end=1) for name in names}
    for output, length in zip(graph.output, lengths, strict=True):
        tensor_type = output.type.tensor_type
        rank, missing = len(tensor_type.shape.dim), add_node("Sub", [length], counts[output.name])
        padding = add_node("Pad", missing, [rank, rank - 1])  # `missing` at the end of axis 0
        shape = [length, *(dim.dim_value or None for dim in tensor_type.shape.dim[1:])]
        outputs.append(
            (add_node("Pad", f"{output.name}/row", padding), tensor_type.elem_type, shape)
        )
    outputs.append(
        (
            add_node("Concat", *map(counts.__getitem__, counted_outputs), axis=0),
            TensorProto.INT64,
            [2],
        )
    )

    describe = helper.make_tensor_value_info
    body = helper.make_graph(
        nodes,
        "image",
        [describe("index", TensorProto.INT64, []), describe("running", TensorProto.BOOL, [])],
        [
            describe(add_node("Identity", "running"), TensorProto.BOOL, []),
            *(describe(*x) for x in outputs),
        ],
        constants,
    )
    names.append("counts")
    graph.CopyFrom(
        helper.make_graph(
            [
                helper.make_node("Shape", ["images"], ["batch/shape"], end=1),
                helper.make_node("Squeeze", ["batch/shape"], ["batch/size"]),
                helper.make_node("Loop", ["batch/size", ""], names, body=body),
            ],
            "batch",
            [describe("images", TensorProto.UINT8, ["batch", "height", "width", 3])],
            [
                describe(name, kind, ["batch", *shape])
                for name, (_, kind, shape) in zip(names, outputs, strict=True)
            ],
        )
    )
