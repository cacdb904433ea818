"""Find out, by running the original, which inputs' unnamed first axes are independent of the batch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from modelkiln.contract.options import Options
from modelkiln.contract.report import Dimension
from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.build.shape_plan import symbol_stems
from modelkiln.conversion.build.validation import Validator
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.trials.generation import NothingRuns, TrialGenerator
from modelkiln.conversion.check.trials.resizing import resized
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes, asked_inputs
from modelkiln.conversion.core.operators import operands_of
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.passes import InferShapesPass

_MAX_GROUPS_TRIED = 24
_ROWS = 2  # One row would be broadcast.
_MOST_ROWS = 64

_log = logging.getLogger(__name__)


def unnamed_first_axes(signature: Signature, shapes: InputShapes, options: Options) -> list[str]:
    """The inputs whose first axis is taken for the batch only because it is free and nobody has named it."""
    named = [
        name for name, entry in asked_inputs(signature.inputs, options).items() if isinstance(_first(entry.shape), str)
    ]
    free = [spec.name for spec in signature.inputs if spec.shape and spec.shape[0] is None and spec.name not in named]
    sizes = {name: shapes.shapes[name][0] for name in free if not signature.batch_axes.get(name)}
    return [name for name, size in sizes.items() if size == BATCH or isinstance(size, int)]


def _first(shape: Sequence[Dimension] | None) -> Dimension:
    return shape[0] if shape else None


def with_first_axes_named(
    unnamed: list[str], candidate: Candidate, shapes: InputShapes, validator: Validator
) -> Signature:
    """The original's signature. Where it takes these inputs with unequal first axes, each such axis has a symbol."""
    signature = validator.original.signature
    tied = InputShapes(
        shapes.shapes | {name: [BATCH, *shapes.shapes[name][1:]] for name in unnamed}, state=shapes.state
    )
    ignored = candidate.ignored_inputs()
    used = [name for name in unnamed if name not in ignored]
    groups = _groups(used, candidate.literal, _probe(candidate, tied, validator))
    if len(groups) < 2:
        return signature
    stems = symbol_stems(signature.input_names)
    symbols = {name: f"{stems[group[0]]}_dim0" for group in groups for name in group}
    symbols |= dict.fromkeys(_leading(groups, candidate.literal), BATCH)
    inputs = [
        spec.model_copy(update={"shape": [symbols[spec.name], *(spec.shape or [])[1:]]})
        if spec.name in symbols
        else spec
        for spec in signature.inputs
    ]
    return replace(signature, inputs=inputs)


def _probe(candidate: Candidate, tied: InputShapes, validator: Validator) -> Callable[[frozenset[str]], bool]:
    """A test of whether the original runs both when some inputs have more rows than the others, and fewer."""
    original, usages = validator.original, candidate.usages
    base: Tensors = {}
    if validator.samples and all(
        array.ndim == len(tied.shapes[name]) for name, array in validator.samples.arrays.items()
    ):
        base = validator.samples.arrays
    else:
        try:
            base = TrialGenerator(Reference(original, tied, {}), usages).first(_ROWS).first.feed
        except (NothingRuns, RunError) as error:
            _log.info("The first axes cannot be told apart: %s", error)
    counts = {name: len(base[name]) for name in tied.batched if base}
    if len(set(counts.values())) == 1:
        counts = dict.fromkeys(counts, min(max(*counts.values(), _ROWS), _MOST_ROWS))

    def runs_with_another_row(names: frozenset[str]) -> bool:
        sizes = {name: list(array.shape) for name, array in base.items()}
        for name, axis in tied.batch_axes.items():
            sizes[name][axis] = counts[name] + (name in names)
        try:
            original.reset()
            original.run(resized(base, sizes, usages), original.signature.output_names)
        except RunError:
            return False
        return True

    return lambda names: (
        bool(base) and runs_with_another_row(names) and runs_with_another_row(frozenset(counts) - names)
    )


def _groups(names: list[str], model: ir.Model, is_independent: Callable[[frozenset[str]], bool]) -> list[list[str]]:
    """The inputs that must have as many rows as each other. Only those that the graph combines are tried together."""
    groups = [names] if names else []
    for chosen in list(dict.fromkeys(_combined(model, names)))[:_MAX_GROUPS_TRIED]:
        parts = [[name for name in group if (name in chosen) is side] for group in groups for side in (True, False)]
        if sum(map(bool, parts)) > len(groups) and is_independent(chosen):
            groups = [part for part in parts if part]
    return sorted(groups, key=lambda group: names.index(group[0]))


def _combined(model: ir.Model, names: list[str]) -> Iterator[frozenset[str]]:
    """Each of these inputs, and for each node those among them that it depends on."""
    origins = {value: frozenset([str(value.name)]) for value in model.graph.inputs if value.name in names}
    yield from origins.copy().values()
    for node in model.graph:
        own = frozenset[str]().union(*(origins.get(value, ()) for value in operands_of(node)))
        origins |= dict.fromkeys(node.outputs, own)
        yield own


def _leading(groups: list[list[str]], model: ir.Model) -> list[str]:
    """The group that keeps the name `batch`: the one whose rows the first output has, else the first."""
    symbols = {name: f"group{number}" for number, group in enumerate(groups) for name in group}
    shapes = {
        str(value.name): [
            symbols[str(value.name)],
            *(each if isinstance(each, int) else str(each) for each in value.shape[1:]),
        ]
        for value in model.graph.inputs
        if value.name in symbols and value.shape
    }
    shape = InferShapesPass(shapes)(model.clone()).model.graph.outputs[0].shape
    return next((group for group in groups if shape and symbols[group[0]] == str(shape[0])), groups[0])
