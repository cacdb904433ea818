"""Give a source's inputs and outputs other names, or channels first. Validation then covers that too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.input_shapes import asked_inputs
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.exported import name_ends
from modelkiln.conversion.sources.interface import Array, Effort, Export, Shapes, Source, Tensors

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)

_Size = TypeVar("_Size")


@dataclass(frozen=True)
class _End:
    name: str
    is_turned: bool

    def shape(self, own: Sequence[_Size]) -> list[_Size]:
        return [own[axis] for axis in _TO_NCHW] if self.is_turned and len(own) == 4 else list(own)

    def shown(self, own: Array) -> Array:
        return own.transpose(_TO_NCHW).copy() if self.is_turned else own

    def own(self, shown: Array) -> Array:
        return shown.transpose(_TO_NHWC).copy() if self.is_turned else shown


def presented(source: Source, options: Options) -> tuple[Source, Options]:
    if not (options.rename_inputs or options.rename_outputs or options.inputs_as_nchw or options.outputs_as_nchw):
        return source, options
    asked = asked_inputs(source.inputs, options)
    # New names go in the order of `inputs`, as they do for tf2onnx.
    by_name = {spec.name: spec for spec in source.inputs}
    ordered = [by_name[name] for name in dict.fromkeys([*asked, *by_name])]
    inputs = _ends(ordered, options.rename_inputs, options.inputs_as_nchw, "input")
    outputs = _ends(source.outputs, options.rename_outputs, options.outputs_as_nchw, "output")
    names = [end.name for end in (*inputs.values(), *outputs.values())]
    if len(set(names)) < len(names):
        message = f"The result's inputs and outputs would be called {listed(names)}."
        raise ModelkilnError("invalid_options", message, "Give each a name of its own.")
    entries = [
        entry.model_copy(update={"name": inputs[name].name, "shape": entry.shape and inputs[name].shape(entry.shape)})
        for name, entry in asked.items()
    ]
    return _Presented(source, inputs, outputs), options.model_copy(update={"inputs": entries})


def _ends(
    specs: list[TensorSpec], renaming: Mapping[str, str] | list[str], turned: list[str], side: str
) -> dict[str, _End]:
    own = [spec.name for spec in specs]
    if isinstance(renaming, list) and len(renaming) not in (0, len(own)):
        message = f"`rename_{side}s` has {len(renaming)} names, and the model has {len(own)} {side}s: {listed(own)}."
        raise ModelkilnError("invalid_options", message, 'Give one for each, or an object: {"old": "new"}.')
    pairs = zip(own, renaming, strict=False) if isinstance(renaming, list) else renaming.items()
    names = {name: name for name in own} | {match_name(old, own, side): new for old, new in pairs}
    by_either_name = {new: old for old, new in names.items()} | {name: name for name in own}
    to_turn = {by_either_name[match_name(name, by_either_name, side)] for name in turned}
    for spec in (spec for spec in specs if spec.name in to_turn and spec.shape is not None and len(spec.shape) != 4):
        raise _not_an_image(spec.name, side)
    return {name: _End(names[name], name in to_turn) for name in own}


def _not_an_image(name: str, side: str) -> ModelkilnError:
    message = f"{name} does not have four dimensions, so it cannot be turned from NHWC to NCHW."
    return ModelkilnError("invalid_options", message, f"Leave it out of `{side}s_as_nchw`.")


class _Presented:
    def __init__(self, source: Source, inputs: dict[str, _End], outputs: dict[str, _End]) -> None:
        self._source, self._inputs, self._outputs = source, inputs, outputs
        self.efforts = source.efforts
        self.inputs = [_spec(spec, inputs[spec.name]) for spec in source.inputs]
        self.outputs = [_spec(spec, outputs[spec.name]) for spec in source.outputs]
        own = source.traits
        self.traits = replace(
            own,
            output_steps={outputs[name].name: step for name, step in own.output_steps.items()},
            beneath={outputs[name].name: tensors for name, tensors in own.beneath.items()},
            batch_axes={inputs[name].name: axis for name, axis in own.batch_axes.items()},
            saved_shapes={inputs[name].name: inputs[name].shape(shape) for name, shape in own.saved_shapes.items()},
            quantised_inputs=own.quantised_inputs and {inputs[name].name for name in own.quantised_inputs},
        )

    def choose_opset(self, asked: int | None) -> int:
        return self._source.choose_opset(asked)

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        ends = {spec.name: self._inputs[spec.name] for spec in self._source.inputs}
        own = {
            name: [shapes[end.name][axis] for axis in _TO_NHWC] if end.is_turned else shapes[end.name]
            for name, end in ends.items()
        }
        return self._source.export(own, opset, effort, exposed).finished_with(self._present)

    def _present(self, model: ir.Model) -> ir.Model:
        graph, editor = model.graph, GraphEditor(model, "layout")
        inputs = [self._inputs[str(value.name)] for value in graph.inputs]
        outputs = [self._outputs.get(str(value.name), _End(str(value.name), False)) for value in graph.outputs]
        for value in (value for value, end in zip(graph.inputs, inputs, strict=True) if end.is_turned and value.uses()):
            users, turned = value.uses(), editor.before(graph[0], "Transpose", value, perm=_TO_NHWC)
            for user, position in users:
                user.replace_input_with(position, turned)
        for position in (position for position, end in enumerate(outputs) if end.is_turned):
            graph.append(node := editor.node("Transpose", graph.outputs[position], perm=_TO_NCHW))
            node.outputs[0].type, graph.outputs[position] = graph.outputs[position].type, node.outputs[0]
        name_ends(model, [end.name for end in inputs], [end.name for end in outputs])
        return model

    def run(self, feed: Tensors) -> Tensors:
        return self._shown(self._source.run(self._own(feed)))

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        own = {end.name: name for name, end in self._outputs.items()}
        results = self._source.run_inner(self._own(feed), [own.get(name, name) for name in names], forced)
        return {
            name: self._outputs[own[name]].shown(results[own[name]]) if name in own else results[name] for name in names
        }

    def _own(self, feed: Tensors) -> Tensors:
        return {name: end.own(feed[end.name]) for name, end in self._inputs.items()}

    def _shown(self, results: Tensors) -> Tensors:
        for name in (name for name, end in self._outputs.items() if end.is_turned and results[name].ndim != 4):
            raise _not_an_image(name, "output")
        return {end.name: end.shown(results[name]) for name, end in self._outputs.items()}

    def inner_tensors(self) -> Mapping[str, str]:
        shown = {end.name for end in self._outputs.values()}
        return {name: operator for name, operator in self._source.inner_tensors().items() if name not in shown}

    def frozen_graph(self) -> bytes | None:
        return self._source.frozen_graph()


def _spec(spec: TensorSpec, end: _End) -> TensorSpec:
    return TensorSpec(name=end.name, dtype=spec.dtype, shape=spec.shape and end.shape(spec.shape))
