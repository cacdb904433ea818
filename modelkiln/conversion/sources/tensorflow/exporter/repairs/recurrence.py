"""Write a recurrence: as one of ONNX's recurrent operators, or as a Scan where those cannot express its step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site

# From the site of the body, the states and one step of each sequence, to the new states and then the step's result.
Step = Callable[..., Sequence[str]]


def recurrent_op(site: Site, operator: str, *operands: str, **attributes: Any) -> list[str]:
    """Add an LSTM, a GRU or an RNN. Returns its sequence, and then its last states. "" is an absent operand."""
    count = 3 if operator == "LSTM" else 2
    node = site.graph.make_node(operator, list(operands), attributes, count, op_name_scope=site.node.name)
    return list(node.output)


def scan(
    site: Site,
    step: Step,
    states: Sequence[tuple[str, int]],
    sequences: Sequence[tuple[str, int]],
    *,
    is_backward: bool,
) -> list[str]:
    """Add a Scan over the first axis. Returns its sequence, and then its last states.

    Each state and each step of a sequence is a float32 matrix with a row for each example, and is given with its width.
    """
    inner = copy.copy(site)
    inner.graph = body = site.graph.create_new_graph_with_same_config()
    body.parent_graph = site.graph
    arguments = [utils.make_name(f"{site.node.name}/step") for _ in (*states, *sequences)]
    for name, (_, width) in zip(arguments, (*states, *sequences), strict=True):
        body.add_graph_input(name, TensorProto.FLOAT, [-1, width])
    widths = [width for _, width in (*states, states[0])]
    for result, width in zip(step(inner, *arguments), widths, strict=True):
        body.add_graph_output(inner.op("Identity", result), TensorProto.FLOAT, [-1, width])
    directions = {"scan_input_directions": [1] * len(sequences), "scan_output_directions": [1]} if is_backward else {}
    *last, sequence = site.graph.make_node(
        "Scan",
        [tensor for tensor, _ in (*states, *sequences)],
        {"num_scan_inputs": len(sequences), **directions},
        len(widths),
        op_name_scope=site.node.name,
        shapes=[*([-1, width] for width in widths[:-1]), [-1, -1, widths[-1]]],
        dtypes=[TensorProto.FLOAT] * len(widths),
        branches={"body": body},
    ).output
    return [sequence, *last]


def part(site: Site, tensor: str, start: int, size: int, axis: int = -1) -> str:
    return site.op("Slice", tensor, np.array([start]), np.array([start + size]), np.array([axis]))


def swap_time_and_batch(site: Site, sequence: str) -> str:
    return site.op("Transpose", sequence, perm=[1, 0, 2])
