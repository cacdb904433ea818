"""Replace a fake quantiser that has an observer with a plain one, at the range that it was saved with."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow
from modelkiln.conversion.sources.pytorch.analysis.observers import FakeQuantiser, fake_quantisers
from modelkiln.conversion.sources.pytorch.analysis.training import Switches
from modelkiln.conversion.sources.pytorch.edits.building import insert, replace


def drop_observers_in_script(graph: Any, flow: Dataflow, switches: Switches) -> None:
    for node, operator, arguments in _plain_forms(flow, switches, lambda node: list(node.inputs())):
        with graph.insert_point_guard(node):
            replace(node, insert(graph, operator, *arguments))


def drop_observers_in_program(flow: Dataflow, switches: Switches) -> None:
    for node, operator, arguments in _plain_forms(flow, switches, lambda node: node.args):
        node.target, node.args, node.kwargs = getattr(torch.ops.aten, operator).default, arguments, {}


def _plain_forms(
    flow: Dataflow, switches: Switches, inputs_of: Callable[[Any], Any]
) -> Iterator[tuple[Any, str, tuple[Any, ...]]]:
    for each in (each for each in fake_quantisers(flow) if switches.noise or not each.is_observing):
        node, settings = each.call.node, each.settings
        x, _, _, _, _, scales, zeros, *_ = inputs_of(node)
        limits = settings["quant_min"], settings["quant_max"]
        _update_steps(each)
        if not settings["fake_quant_on"].any():
            yield node, "clone", (x,)
        elif settings["per_row_fake_quant"]:
            yield node, "fake_quantize_per_channel_affine", (x, scales, zeros, settings["ch_axis"], *limits)
        else:
            steps = float(settings["scale"]), int(settings["zero_point"])
            yield node, "fake_quantize_per_tensor_affine", (x, *steps, *limits)


def _update_steps(quantiser: FakeQuantiser) -> None:
    """Each call works out the scale and the zero point afresh from the range, and stores them."""
    settings = quantiser.settings | {"observer_on": torch.zeros_like(quantiser.settings["observer_on"])}
    channels = torch.zeros([1] * max(settings["ch_axis"], 0) + [settings["running_min"].numel(), 1])
    torch.ops.aten.fused_moving_avg_obs_fake_quant(channels, **settings)
