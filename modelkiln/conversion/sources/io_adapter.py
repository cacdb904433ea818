"""Give a source's inputs and outputs other names, or channels first.

The exporter's graph and the original's arrays are adapted separately, so validation covers it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.input_shapes import asked_inputs
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.original import InputFacts, Original, Rounding, Untouched
from modelkiln.conversion.core.runner import Intermediate, Runner
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Array, Shapes, Tensors
from modelkiln.conversion.passes import ChannelsFirstIoPass, RenameIoPass
from modelkiln.conversion.passes.channels_first import TO_NCHW, TO_NHWC
from modelkiln.conversion.sources.interface import Export, Exporter, Source

_Size = TypeVar("_Size")


@dataclass(frozen=True)
class _Mapping:
    """How one input or output looks to the caller."""

    name: str
    is_transposed: bool

    def shape(self, own: Sequence[_Size]) -> list[_Size]:
        return [own[axis] for axis in TO_NCHW] if self.is_transposed and len(own) == 4 else list(own)

    def array(self, own: Array) -> Array:
        return own.transpose(TO_NCHW).copy() if self.is_transposed else own

    def spec(self, own: TensorSpec) -> TensorSpec:
        return TensorSpec(name=self.name, dtype=own.dtype, shape=own.shape and self.shape(own.shape))


def with_adapted_io(source: Source, options: Options, findings: Findings) -> tuple[Source, Options]:
    """The source as `rename_*` and `*_as_nchw` want it, and the options with their `inputs` under the new names."""
    if not (options.rename_inputs or options.rename_outputs or options.inputs_as_nchw or options.outputs_as_nchw):
        return source, options
    signature = source.original.signature
    asked = asked_inputs(signature.inputs, options)
    by_name = {spec.name: spec for spec in signature.inputs}
    ordered = [by_name[name] for name in _order_of_new_names(list(by_name), list(asked), options, findings)]
    inputs = _mappings(ordered, options.rename_inputs, options.inputs_as_nchw, "input")
    outputs = _mappings(signature.outputs, options.rename_outputs, options.outputs_as_nchw, "output")
    names = [mapping.name for mapping in (*inputs.values(), *outputs.values())]
    names += [name for piece in signature.state for name in (piece.input, piece.output)]
    if len(set(names)) < len(names):
        message = f"The result's inputs and outputs would be called {listed(names)}."
        raise ModelkilnError("invalid_options", message, "Give each input and output a name of its own.")
    findings.record(*_edits(inputs, "inputs"), *_edits(outputs, "outputs"))
    inputs = {name: inputs[name] for name in by_name}
    entries = [
        entry.model_copy(update={"name": inputs[name].name, "shape": entry.shape and inputs[name].shape(entry.shape)})
        for name, entry in asked.items()
    ]
    findings.class_labels = {outputs[name].name: labels for name, labels in findings.class_labels.items()}
    adapted = replace(
        source,
        original=_AdaptedOriginal(source.original, inputs, outputs),
        exporter=_AdaptedExporter(source.exporter, inputs, outputs),
    )
    return adapted, options.model_copy(update={"inputs": entries})


def _order_of_new_names(own: list[str], asked: list[str], options: Options, findings: Findings) -> list[str]:
    """The order of a list in `rename_inputs`: the report's, unless `inputs` lists them all, as it does for tf2onnx."""
    order = asked if len(asked) == len(own) else own
    if options.rename_inputs and isinstance(options.rename_inputs, list) and asked != own[: len(asked)]:
        summary = (
            f"Took the names in `rename_inputs` to be for {listed(order)}, in that order. "
            'To be explicit, give an object: {"old": "new"}.'
        )
        findings.record(Edit.assumed("renamed", summary, "`inputs` has another order than the model.", order))
    return order


def _mappings(
    specs: list[TensorSpec], renaming: Mapping[str, str] | list[str], transposed: list[str], side: str
) -> dict[str, _Mapping]:
    own = [spec.name for spec in specs]
    if isinstance(renaming, list) and len(renaming) not in (0, len(own)):
        message = f"`rename_{side}s` has {len(renaming)} names, and the model has {len(own)} {side}s: {listed(own)}."
        raise ModelkilnError("invalid_options", message, 'Give one name for each, or an object: {"old": "new"}.')
    pairs = zip(own, renaming, strict=False) if isinstance(renaming, list) else renaming.items()
    names = {name: name for name in own} | {match_name(old, own, side): new for old, new in pairs}
    by_either_name = {new: old for old, new in names.items()} | {name: name for name in own}
    to_transpose = {by_either_name[match_name(name, by_either_name, side)] for name in transposed}
    for spec in (
        spec for spec in specs if spec.name in to_transpose and spec.shape is not None and len(spec.shape) != 4
    ):
        raise _not_an_image(spec.name, side)
    return {name: _Mapping(names[name], name in to_transpose) for name in own}


def _not_an_image(name: str, side: str) -> ModelkilnError:
    message = f"{name} does not have four dimensions, so it cannot be transposed from NHWC to NCHW."
    return ModelkilnError("invalid_options", message, f"Leave it out of `{side}s_as_nchw`.")


def _edits(mappings: dict[str, _Mapping], side: str) -> Iterator[Edit]:
    if renamed := {old: new.name for old, new in mappings.items() if old != new.name}:
        summary = f"Renamed {listed(f'{old} to {new}' for old, new in renamed.items())}."
        yield Edit.asked("renamed", summary, f"rename_{side}", renamed)
    if names := [mapping.name for mapping in mappings.values() if mapping.is_transposed]:
        yield Edit.asked("layout", f"Put the channels first in {listed(names)}.", f"{side}_as_nchw", names)


@dataclass(frozen=True)
class _AdaptedRunner:
    runner: Runner
    inputs: dict[str, _Mapping]
    outputs: dict[str, _Mapping]

    def reset(self) -> None:
        self.runner.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        shown = {mapping.name for mapping in self.inputs.values()}
        own_feed = {name: array for name, array in feed.items() if name not in shown}
        for name, mapping in self.inputs.items():
            array = feed[mapping.name]
            own_feed[name] = array.transpose(TO_NHWC).copy() if mapping.is_transposed else array
        own_names = {mapping.name: name for name, mapping in self.outputs.items()}
        results = self.runner.run(own_feed, [own_names.get(name, name) for name in names])
        return {
            name: self._shown(own_names[name], results[own_names[name]]) if name in own_names else results[name]
            for name in names
        }

    def _shown(self, output: str, array: Array) -> Array:
        if self.outputs[output].is_transposed and array.ndim != 4:
            raise _not_an_image(output, "output")
        return self.outputs[output].array(array)


class _AdaptedOriginal(Original):
    def __init__(self, original: Original, inputs: dict[str, _Mapping], outputs: dict[str, _Mapping]) -> None:
        self._original, self._runner = original, _AdaptedRunner(original, inputs, outputs)
        self._own_names = {mapping.name: name for name, mapping in outputs.items()}
        own, rounding = original.signature, original.rounding
        self.signature = Signature(
            [inputs[spec.name].spec(spec) for spec in own.inputs],
            [outputs[spec.name].spec(spec) for spec in own.outputs],
            {inputs[name].name: axis for name, axis in own.batch_axes.items()},
            {inputs[name].name: inputs[name].shape(shape) for name, shape in own.saved_shapes.items()},
            own.usual_sizes,
            own.state,
            own.history_mask and inputs[own.history_mask].name,
        )
        self.rounding = Rounding(
            rounding.resolution,
            {outputs[name].name: step for name, step in rounding.output_steps.items()},
            rounding.quantised_inputs and frozenset(inputs[name].name for name in rounding.quantised_inputs),
        )
        self.random_operators, self.why_it_cannot_run = original.random_operators, original.why_it_cannot_run
        self.may_run_during_export, facts = original.may_run_during_export, original.input_facts

        def shown(feed: Tensors) -> Tensors:
            return {inputs[name].name: inputs[name].array(array) for name, array in feed.items()}

        self.input_facts = InputFacts(
            facts.compared,
            {inputs[starts].name: inputs[other].name for starts, other in facts.offsets.items()},
            facts.example and shown(facts.example),
            facts.checks_ids,
            {inputs[name].name: replace(each, of=inputs[each.of].name) for name, each in facts.lengths.items()},
            {inputs[name].name: each for name, each in facts.output_shapes.items()},
            {inputs[name].name: each for name, each in facts.lookups.items()},
            [replace(each, feed=shown(each.feed)) for each in facts.prepared],
            {mapping.name: facts.own_names.get(name, name) for name, mapping in inputs.items()},
        )

    def reset(self) -> None:
        self._runner.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self._runner.run(feed, names)

    def untouched(self) -> Untouched | None:
        own = self._original.untouched()
        return own and replace(own, runner=replace(self._runner, runner=own.runner))

    def intermediates(self) -> Mapping[str, str]:
        return {name: kind for name, kind in self._original.intermediates().items() if name not in self._own_names}

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self._original.upstream_of(self._own_names[output])


class _AdaptedExporter(Exporter):
    def __init__(self, exporter: Exporter, inputs: dict[str, _Mapping], outputs: dict[str, _Mapping]) -> None:
        self._exporter, self._inputs, self._outputs = exporter, inputs, outputs
        self.optimisations, self.fusions = exporter.optimisations, exporter.fusions

    def choose_opset(self, asked: int | None) -> int:
        return self._exporter.choose_opset(asked)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        own = {
            name: [shapes[mapping.name][axis] for axis in TO_NHWC] if mapping.is_transposed else shapes[mapping.name]
            for name, mapping in self._inputs.items()
        }
        shown = {mapping.name for mapping in self._inputs.values()}
        own |= {name: shape for name, shape in shapes.items() if name not in shown}  # The state.
        return self._exporter.export(own, opset, steps, exposed).finished_with(self._adapt)

    def _adapt(self, model: ir.Model) -> ir.Model:
        sides = (self._inputs, self._outputs)
        inputs, outputs = (
            [side.get(str(value.name), _Mapping(str(value.name), False)) for value in values]
            for side, values in zip(sides, (model.graph.inputs, model.graph.outputs), strict=True)
        )
        ChannelsFirstIoPass(*([name for name, each in side.items() if each.is_transposed] for side in sides))(model)
        return RenameIoPass([mapping.name for mapping in inputs], [mapping.name for mapping in outputs])(model).model

    def can_expose(self, intermediate: str) -> bool:
        return self._exporter.can_expose(intermediate)

    def frozen_graph(self) -> bytes | None:
        return self._exporter.frozen_graph()
