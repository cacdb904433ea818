"""Run an unedited graph as eval mode would, by answering its calls of training operators as they are made.

The exporter's copy gets there by edits to its graph. This shares nothing with them, so the check sees their faults.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from modelkiln.conversion.sources.pytorch.analysis.observers import OBSERVING_QUANTISER
from modelkiln.conversion.sources.pytorch.analysis.training import LoweredDropout, Switches
from modelkiln.conversion.sources.pytorch.guards import guarded
from modelkiln.conversion.sources.pytorch.operator_mode import Answer, Arguments, OperatorMode, call_with

_SELU_FLOOR = 1.7580993408473766  # Alpha dropout sets what it drops to the negative of this.


def _unchanged(operator: Any, arguments: Arguments) -> Any:
    tensor = next(iter(arguments.values()))
    return (tensor, torch.ones_like(tensor, dtype=torch.bool)) if len(operator._schema.returns) == 2 else tensor


def _with_the_mean_slope(operator: Any, arguments: Arguments) -> Any:
    slope = (arguments["lower"] + arguments["upper"]) / 2
    result = functional.leaky_relu(arguments["self"], slope, inplace=operator._opname.endswith("_"))
    return (result, arguments["noise"]) if len(operator._schema.returns) == 2 else result


def _without_dropout(operator: Any, arguments: Arguments) -> Any:
    return call_with(
        operator, {name: 0.0 if name.startswith("dropout") else value for name, value in arguments.items()}
    )


def _without_observing(operator: Any, arguments: Arguments) -> Any:
    return call_with(operator, arguments | {"observer_on": torch.zeros_like(arguments["observer_on"])})


def _with_running_statistics(operator: Any, arguments: Arguments) -> Any:
    mean, variance = arguments.get("running_mean"), arguments.get("running_var")
    if mean is None:
        return call_with(operator, arguments)
    weight, bias = arguments["weight"], arguments["bias"]
    result = functional.batch_norm(arguments["input"], mean, variance, weight, bias, eps=arguments["eps"])
    count = len(operator._schema.returns)
    return result if count == 1 else (result, *[torch.empty(0)] * (count - 3), mean, variance)


_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_NOISE: dict[str, Answer] = {
    **dict.fromkeys((*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS), "native_dropout"), _unchanged),
    **dict.fromkeys(("rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_functional"), _with_the_mean_slope),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "scaled_dot_product_attention"), _without_dropout),
    "_scaled_dot_product_attention_math": _without_dropout,
    OBSERVING_QUANTISER: _without_observing,
}
_STATISTICS = dict.fromkeys(
    (
        *("batch_norm", "instance_norm", "native_batch_norm", "_batch_norm_impl_index", "_native_batch_norm_legit"),
        "_native_batch_norm_legit_functional",
    ),
    _with_running_statistics,
)


class EvalMode(OperatorMode):  # type: ignore[no-untyped-call]
    """PyTorch's operators as eval mode has them."""

    def __init__(self, switches: Switches) -> None:
        super().__init__(guarded((_NOISE if switches.noise else {}) | (_STATISTICS if switches.statistics else {})))


class EvalInterpreter(torch.fx.Interpreter):
    """An interpreter of a torch.export graph, in eval mode.

    Lowered dropout runs with a mask that keeps everything, and then has the scaling that its rate implies undone.
    """

    def __init__(self, module: GraphModule, mode: EvalMode, dropouts: Sequence[LoweredDropout]) -> None:
        super().__init__(module)
        self._mode, self._dropouts = mode, dropouts
        self._masks = {dropout.mask for dropout in dropouts}
        self._results = {dropout.result: dropout for dropout in dropouts}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._mode.answer(target, args, kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        body = super().get_attr(target, args, kwargs)
        if not isinstance(body, GraphModule):
            return body
        return lambda *given: EvalInterpreter(body, self._mode, self._dropouts).run(*given, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n in self._masks:
            return torch.ones_like(result)
        return _unscaled(result, self._results[n]) if n in self._results else result


def _unscaled(result: torch.Tensor, dropout: LoweredDropout) -> Any:
    kept: Any = dropout.mask.args[1]
    if "alpha" not in dropout.function:
        return result * kept
    return result * (kept * (1 + _SELU_FLOOR**2 * (1 - kept))) ** 0.5 - _SELU_FLOOR * (1 - kept)
