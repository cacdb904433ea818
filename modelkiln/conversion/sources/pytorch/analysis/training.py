"""Find the operators that a graph calls in training mode."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow

_FLAGS = ("train", "training", "use_input_stats")
_DROPOUT_FUNCTION = re.compile(r"\w+\.(feature_)?(alpha_)?dropout([123]d)?_?")
_RANDOM = {
    *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "poisson"),
    *("rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random", "randperm", "uniform"),
    *("normal_functional", "_sample_dirichlet", "_standard_gamma"),
}


@dataclass(frozen=True)
class Switches:
    """Which of the training behaviour that is wired into a graph is switched off."""

    noise: bool  # Dropout of every kind, rrelu's random slopes, and the observers of fake quantisers.
    statistics: bool  # The use of a batch's or an instance's own statistics, where running ones are kept.


@dataclass(frozen=True)
class TrainingCall:
    """A call that has one argument set for training."""

    call: Call
    argument: str
    in_eval_mode: Any  # That argument's value for inference.

    @property
    def uses_statistics(self) -> bool:
        return "running_mean" in self.call.arguments

    @property
    def is_random(self) -> bool:
        return not self.uses_statistics and all(self.call.arguments.get(name) != 0 for name in ("p", "dropout"))

    def is_switched_by(self, switches: Switches) -> bool:
        return switches.statistics if self.uses_statistics else switches.noise


@dataclass(frozen=True)
class LoweredDropout:
    """Dropout that run_decompositions() has turned into arithmetic on a random mask."""

    function: str
    mask: Node
    source: Node
    result: Node


def training_calls(flow: Dataflow) -> list[TrainingCall]:
    found = []
    for call in flow.graph.all_calls():
        arguments = call.arguments
        if "running_mean" in arguments and arguments["running_mean"] is None:
            continue  # It has only the batch's statistics, in eval mode too.
        if isinstance(arguments.get("dropout_p"), float) and arguments["dropout_p"] > 0:
            found.append(TrainingCall(call, "dropout_p", 0.0))
        found += [TrainingCall(call, flag, False) for flag in _FLAGS if arguments.get(flag) is True]
    return found


def lowered_dropouts(flow: Dataflow) -> list[LoweredDropout]:
    """They are told by the record of the PyTorch function that each node came from."""
    groups = defaultdict(list)
    for call in flow.graph.all_calls():
        origin = call.node.meta.get("torch_fn") if isinstance(call.node, Node) else None
        if origin and _DROPOUT_FUNCTION.fullmatch(origin[1]):
            groups[call.node.graph, *origin].append(call)
    found = []
    for (_, _, function), calls in groups.items():
        nodes = [call.node for call in calls]
        masks = [call.node for call in calls if call.operator == "bernoulli" and len(call.node.args) == 2]
        products = (call.node for call in calls if call.operator == "mul" and len(call.node.all_input_nodes) == 2)
        product = next(products, None)
        if len(masks) == 1 and product:
            sums = [user for user in product.users if user in nodes and "alpha" in function]
            found.append(LoweredDropout(function.partition(".")[2], masks[0], product.args[0], (sums or [product])[0]))
    return found


def random_operators(flow: Dataflow) -> list[str]:
    """The operators that draw random numbers as this graph calls them."""
    always = (call.operator for call in flow.graph.all_calls() if call.operator.removesuffix("_") in _RANDOM)
    return sorted({*always, *(each.call.operator for each in training_calls(flow) if each.is_random)})
