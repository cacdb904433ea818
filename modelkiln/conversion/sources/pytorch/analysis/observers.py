"""Find the fake quantisers of quantisation-aware training, which adjust their range at each call until stopped."""

from dataclasses import dataclass
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow

OBSERVING_QUANTISER = "fused_moving_avg_obs_fake_quant"


@dataclass(frozen=True)
class FakeQuantiser:
    """One call of that operator. `settings` has the contents of every argument but the tensor that it rounds."""

    call: Call
    settings: dict[str, Any]

    @property
    def is_observing(self) -> bool:
        return bool(self.settings["observer_on"].any())


def fake_quantisers(flow: Dataflow) -> list[FakeQuantiser]:
    calls = list(flow.graph.all_calls())
    attributes: dict[Any, Any] = {
        call.results[0]: call.arguments.get("self") for call in calls if call.operator == "GetAttr"
    }
    found = []
    for call in (call for call in calls if call.operator == OBSERVING_QUANTISER):
        given = {name: attributes.get(each, each) for name, each in call.arguments.items() if name != "self"}
        settings = {name: flow.stored.get(each, each) for name, each in given.items()}
        if all(isinstance(each, torch.Tensor | int | float) for each in settings.values()):
            found.append(FakeQuantiser(call, settings))
    return found
