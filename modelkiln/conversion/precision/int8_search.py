"""Find the cheapest int8 model that is close enough: by another calibration, or by sparing channels or layers."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import KeptNode, Reduction
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.operators import label
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.passes import (
    QuantiseDynamicallyPass,
    QuantisePass,
    ResidualsAsSumsPass,
    SmoothOutlierChannelsPass,
)
from modelkiln.conversion.passes.int8 import PRODUCTS, Calibration, quantisable
from modelkiln.conversion.passes.outlier_channels import Outliers, weights_by_channel
from modelkiln.conversion.precision.int8_layers import by_harm, channel_peaks

# The search sees only the inputs that it tunes on, and others may do worse. A calibration fits those more closely.
_SHARE_TO_AIM_FOR = {"static": 0.7, "dynamic": 0.9}
_SEARCH_RUNS = 5  # No further try begins after as long as this many runs may take.
_CALLS_FOR_PERCENTILES = 16  # ONNX Runtime holds every tensor of each in memory.
_CALLS_FOR_PEAKS = 32
_OUTLIERS = 8
_LEAST_CHANNELS = 8 * _OUTLIERS
_OUTLIER_RATIOS = (8, 4)  # Of an input's largest channel to its median one.
_WORTHWHILE = 0.9  # A change is kept if it leaves no more than this share of the error.

# It checks a quantised model, and gives the share of the tolerance that it uses, and the feed to trace its error on.
Measure = Callable[[ir.Model], tuple[float, Tensors | None]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Recipe:
    calibration: Calibration = "min_max"
    smoothed: frozenset[str] = frozenset()  # The inputs of layers whose channels are made more alike.
    split: frozenset[str] = frozenset()  # Those of them whose largest channels stay in float32, which costs more time.
    spared: frozenset[ir.Node] = frozenset()


@dataclass(frozen=True)
class _Try:
    recipe: _Recipe
    model: ir.Model = field(repr=False)
    used: float
    worst_feed: Tensors | None = field(repr=False)


class Int8Search:
    """One search. `feeds` gives the calls that calibrate it, afresh each time."""

    def __init__(
        self,
        model: ir.Model,
        feeds: Callable[[], Iterator[Tensors]],
        measure: Measure,
        options: Options,
        seconds: float,
    ) -> None:
        self._model, self._feeds, self._measure, self._seconds = model, feeds, measure, seconds
        self._for_a_cpu, self._is_dynamic = options.is_for_a_cpu, options.quantization == "dynamic"
        self._aim, self._deadline = _SHARE_TO_AIM_FOR[options.quantization], time.monotonic() + _SEARCH_RUNS * seconds
        layers = quantisable(model, for_a_cpu=self._for_a_cpu)
        self._layers = [layer for layer in layers if layer.op_type in PRODUCTS or not self._is_dynamic]
        _refuse_without_layers(model, self._layers, could_be_static=bool(layers))
        self._wide = [each for each in self._layers if _channel_count(each) >= _LEAST_CHANNELS]
        self._ranges: dict[_Recipe, Path] = {}
        self._peaks: Tensors = {}
        self.is_cut_short = False

    def run(self, reduction: Reduction) -> ir.Model:
        """The best model that was found. How it was made goes into `reduction`."""
        best = self._try(_Recipe())
        if best.used > self._aim and best.worst_feed is not None:
            best = self._with_layers_spared(self._with_outliers_tamed(self._recalibrated(best)))
        recipe, weights = best.recipe, {layer: _weight_count(layer) for layer in self._layers}
        reduction.calibration = "dynamic" if self._is_dynamic else recipe.calibration
        reduction.outliers_in_fp32 = [
            label(each) for each in self._wide if _input_of(each) in recipe.split and each not in recipe.spared
        ]
        reduction.kept_in_fp32 = [
            KeptNode(node=label(each), reason="accuracy") for each in weights if each in recipe.spared
        ]
        reduction.share_kept_in_fp32 = sum(map(weights.__getitem__, recipe.spared)) / max(sum(weights.values()), 1)
        return best.model

    def _recalibrated(self, best: _Try) -> _Try:
        others: Sequence[Calibration] = () if self._is_dynamic else ("moving_average", "percentile")
        return self._best_of(best, (replace(best.recipe, calibration=other) for other in others))

    def _with_outliers_tamed(self, best: _Try) -> _Try:
        """A transformer's layers often have a few channels that are many times as large as the rest."""
        if not (self._wide and self._goes_on(best)):
            return best
        names = list(dict.fromkeys(map(_input_of, self._wide)))
        self._peaks = channel_peaks(self._model, names, islice(self._feeds(), _CALLS_FOR_PEAKS), self._seconds)
        ratios = {name: float(_over_the_median(peaks).max()) for name, peaks in self._peaks.items()}
        ranked = sorted(ratios, key=lambda name: -ratios[name])
        few, many = (sum(ratio > least for ratio in ratios.values()) for least in _OUTLIER_RATIOS)
        by_cost = dict.fromkeys([(few, 0), (few, few // 2), (few, few), (many, few), (many, many)])
        recipes = (
            replace(best.recipe, smoothed=frozenset(ranked[:smoothed]), split=frozenset(ranked[:split]))
            for smoothed, split in by_cost
            if smoothed
        )
        return self._best_of(best, recipes)

    def _with_layers_spared(self, best: _Try) -> _Try:
        sets = _growing_sets(self._ranked(best)) if self._goes_on(best) else ()
        return self._best_of(best, (replace(best.recipe, spared=each) for each in sets))

    def _best_of(self, best: _Try, recipes: Iterator[_Recipe]) -> _Try:
        for recipe in recipes:
            if not self._goes_on(best):
                break
            new = self._try(recipe)
            if new.used <= max(self._aim, _WORTHWHILE * best.used) or new.used <= 1 < best.used:
                best = new
        return best

    def _goes_on(self, best: _Try) -> bool:
        self.is_cut_short = best.used > self._aim and time.monotonic() > self._deadline
        return best.used > self._aim and not self.is_cut_short

    def _try(self, recipe: _Recipe) -> _Try:
        model, spared = self._in_float(recipe)
        if self._is_dynamic:
            model = QuantiseDynamicallyPass(spared)(model).model
        else:
            # Sparing a layer changes no tensor, unless it would have been smoothed.
            key = replace(
                recipe, spared=frozenset(each for each in recipe.spared if _input_of(each) in recipe.smoothed)
            )
            ranges = self._ranges[key] = self._ranges.get(key) or onnx_files.new_path()
            feeds = islice(self._feeds(), _CALLS_FOR_PERCENTILES if recipe.calibration == "percentile" else None)
            model = QuantisePass(feeds, ranges, spared, recipe.calibration, for_a_cpu=self._for_a_cpu)(model).model
        made = _Try(recipe, model, *self._measure(model))
        said = "int8 by %s, with %d inputs smoothed, %d split and %d layers spared, uses %.3g of its tolerance"
        _log.info(said, recipe.calibration, *map(len, (recipe.smoothed, recipe.split, recipe.spared)), made.used)
        return made

    def _in_float(self, recipe: _Recipe) -> tuple[ir.Model, set[str]]:
        """The model to quantise, and the labels of its products that are to stay as they are."""
        # The square root leaves half of a channel's excess in the input, and gives half to the weights.
        outliers = {
            name: Outliers(
                np.sqrt(_over_the_median(peaks)), np.sort(np.argsort(-peaks)[: _OUTLIERS * (name in recipe.split)])
            )
            for name, peaks in self._peaks.items()
            if name in recipe.smoothed
        }
        layers = [each for each in self._wide if _input_of(each) in outliers and each not in recipe.spared]
        smooth = SmoothOutlierChannelsPass({label(each): outliers[_input_of(each)] for each in layers})
        model = smooth(self._model).model
        if self._for_a_cpu:
            ResidualsAsSumsPass()(model)
        return model, {*map(label, recipe.spared), *smooth.narrow_products}

    def _ranked(self, best: _Try) -> list[ir.Node]:
        """The layers, the most harmful first. Ranges that are taken from one call are what dynamic ones would be."""
        if best.worst_feed is None:
            return []
        exact, quantised = self._in_float(best.recipe)[0], best.model
        if self._is_dynamic:
            quantised = QuantisePass(iter([best.worst_feed]), for_a_cpu=True)(exact).model
        own = {label(layer): layer for layer in self._layers}
        ranked = map(label, by_harm(exact, quantised, best.worst_feed, self._seconds))
        return [own[name] for name in ranked if name in own]


def _growing_sets(ranked: list[ir.Node]) -> Iterator[frozenset[ir.Node]]:
    """Ever more of the first layers, but never all. Layers that share an input share its rounding."""
    chosen = last = frozenset[ir.Node]()
    count = 1
    for layer in ranked:
        grown = chosen | {other for other in ranked if other.inputs[0] is layer.inputs[0]}
        if len(grown) == len(ranked):
            break
        chosen = grown
        if len(chosen) >= count:
            yield chosen
            count, last = max(len(chosen) + 1, 3 * len(chosen) // 2), chosen
    if chosen != last:
        yield chosen


def _over_the_median(peaks: Array) -> Array:
    """How many times as large as the median channel each is, and 1 for the smaller ones."""
    return np.asarray(np.maximum(peaks / (np.median(peaks) or peaks.max() or 1), 1))


def _input_of(layer: ir.Node) -> str:
    assert layer.inputs[0] is not None
    return str(layer.inputs[0].name)


def _channel_count(layer: ir.Node) -> int:
    weights = weights_by_channel(layer)
    return 0 if weights is None else len(weights)


def _weight_count(layer: ir.Node) -> int:
    weights = layer.inputs[1]
    return weights.const_value.size if weights is not None and weights.const_value is not None else 0


def _refuse_without_layers(model: ir.Model, layers: list[ir.Node], *, could_be_static: bool) -> None:
    is_quantised = any(node.op_type == "DequantizeLinear" for node in model.graph)
    if could_be_static and not (layers or is_quantised):
        message = "Dynamic quantisation speeds up matrix products, and this model has only convolutions."
        raise ModelkilnError("invalid_options", message, 'Send `samples`, with {"precision": "int8", "target": "cpu"}.')
    if is_quantised or not layers:
        message = "The model is quantised already, or has no float32 convolution or matrix product outside loops."
        raise ModelkilnError("invalid_options", message, "Leave `precision` out.")
