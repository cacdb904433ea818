"""Load the original with the ends, names and sizes that a candidate has."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.build.shape_plan import plan_shapes
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.trials.generation import NothingRuns, TrialGenerator
from modelkiln.conversion.check.trials.input_usage import usages
from modelkiln.conversion.comparing.given_model import GivenModel
from modelkiln.conversion.comparing.pairing import Pairing, pair, without_port
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes, batch_axis
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.sources.interface import Source
from modelkiln.conversion.sources.io_adapter import with_adapted_io

LoadSource = Callable[[Options, Findings], Source]

_NAMED_BY_TENSORS = ("tf_checkpoint", "tf_graph")


class CannotMatch(Exception):
    """The candidate's inputs or outputs alone show that it cannot stand for the original."""


@dataclass(frozen=True)
class Aligned:
    """An original and a candidate that take and give tensors of the same names."""

    original: Original
    given: GivenModel
    shapes: InputShapes


def align(load: LoadSource, given: GivenModel, options: Options, findings: Findings) -> Aligned:
    """Raises `needs_options` where the pairing is not clear, and `CannotMatch`."""
    source = _loaded(load, given, options, findings)
    given = given.with_inputs_fixed(_switches(given, options, findings))
    signature = source.original.signature
    state = {name for piece in signature.state for name in (piece.input, piece.output)}
    if lacking := state.difference(spec.name for spec in (*given.inputs, *given.outputs)):
        raise CannotMatch(
            f"The original keeps state between calls, and the candidate has no {listed(sorted(lacking), 4)}"
        )

    inputs = pair(signature.inputs, [spec for spec in given.inputs if spec.name not in state])
    _require_all_inputs(inputs)
    source = _renamed(source, inputs, "input", findings)
    shapes = _shapes(source.original.signature, given, findings)

    outputs = pair(_outputs_as_run(source.original, given, shapes), [s for s in given.outputs if s.name not in state])
    if outputs.only_in_the_original and outputs.only_in_the_candidate:
        raise outputs.question("output")
    for specs, said in (
        (outputs.only_in_the_original, "The candidate lacks the original's {}."),
        (outputs.only_in_the_candidate, "The original has nothing to check the candidate's {} against."),
    ):
        if names := [spec.name for spec in specs]:
            findings.record(
                Edit.assumed("pairing", said.format(listed(names)), "Nothing matches by name or shape.", names)
            )
    signature = source.original.signature
    source.original.signature = replace(signature, outputs=[s for s in signature.outputs if s.name in outputs.names])
    return Aligned(_renamed(source, outputs, "output", findings).original, given, shapes)


def _loaded(load: LoadSource, given: GivenModel, options: Options, findings: Findings) -> Source:
    """The original, cut where the candidate's names say, if it has tensors of those names."""
    for changes in _readings(given, options, findings):
        found = findings.model_copy(deep=True)
        with contextlib.suppress(ModelkilnError):
            source = load(Options.model_validate(options.as_given() | changes), found)
            for name in Findings.model_fields:
                setattr(findings, name, getattr(found, name))
            return source
    return load(options, findings)


def _readings(given: GivenModel, options: Options, findings: Findings) -> Iterator[dict[str, Any]]:
    """Options that the candidate suggests, the most telling first."""
    if findings.format in _NAMED_BY_TENSORS:
        outputs = {} if options.outputs or options.rename_outputs else {"outputs": [s.name for s in given.outputs]}
        if not (options.inputs or options.rename_inputs or options.inputs_as_nchw):
            # A scalar may be a training switch, which would stay an input if it were named.
            named = [spec for spec in given.inputs if spec.shape]
            yield outputs | {"inputs": [{"name": s.name, "shape": _sizes(s), "dtype": s.dtype} for s in named]}
        yield outputs
    elif findings.format == "pytorch" and not any(spec.name.startswith("past_key_values.") for spec in given.inputs):
        yield {"use_cache": False}  # Any upload but a Hugging Face folder refuses it before anything is loaded.


def _sizes(spec: TensorSpec) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in spec.shape or ()]


def _switches(given: GivenModel, options: Options, findings: Findings) -> dict[str, Any]:
    """The values for the candidate's inputs that `constants` fixes, or that are switches in a signature."""
    fixed = {place: edit.value for edit in findings.edits if edit.value is not None for place in edit.places}
    known = {without_port(name): value for name, value in (fixed | options.constants).items()}
    values = {spec.name: known[without_port(spec.name)] for spec in given.inputs if without_port(spec.name) in known}
    for name, value in values.items():
        summary = f"The candidate still takes {name}. It was checked only at {value!r:.80}, as the original has it."
        findings.record(Edit.assumed("pairing", summary, "Its callers have to feed that value.", [name]))
    return values


def _require_all_inputs(inputs: Pairing) -> None:
    if inputs.only_in_the_original and inputs.only_in_the_candidate:
        raise inputs.question("input")
    if inputs.only_in_the_candidate:
        names = listed(spec.name for spec in inputs.only_in_the_candidate)
        raise CannotMatch(
            f"The candidate also needs {names}, which the original does not take. "
            "If those are settings, give their values in `constants`"
        )
    if inputs.only_in_the_original:
        names = listed(spec.name for spec in inputs.only_in_the_original)
        raise CannotMatch(f"The original takes {names}, which the candidate does not")


def _renamed(source: Source, pairing: Pairing, side: str, findings: Findings) -> Source:
    if pairing.by_shape:
        pairs = listed(f"{name} with {pairing.names[name]}" for name in pairing.by_shape)
        summary = f"Paired the original's {side} {pairs} in the candidate, since no other fits."
        findings.record(Edit.checked("pairing", summary, "The check fails if that is wrong.", pairing.by_shape))
    return with_adapted_io(source, Options.model_validate({f"rename_{side}s": pairing.names}), Findings())[0]


def _shapes(signature: Signature, given: GivenModel, findings: Findings) -> InputShapes:
    """The sizes that both take. A batch that only the original fixes is checked in slices of its own size."""
    offered, entries = {spec.name: spec for spec in given.inputs}, []
    for own in (spec for spec in signature.inputs if offered[spec.name].shape is not None):
        sizes, axis = _sizes(offered[own.name]), batch_axis(own, None, signature.batch_axes)
        wanted = _sizes(own) if own.shape is not None else sizes
        pairs = [each for at, each in enumerate(zip(sizes, wanted, strict=False)) if at != axis or len(sizes) < 2]
        if len(sizes) != len(wanted) or any(None not in each and each[0] != each[1] for each in pairs):
            layout = " If only its channels come first, name it in `inputs_as_nchw`." * (len(sizes) == len(wanted) == 4)
            raise CannotMatch(f"{own.name} is {offered[own.name].shape}, where the original's is {own.shape}.{layout}")
        if any(size and not free for size, free in zip(sizes, wanted, strict=True)):
            summary = (
                f"The candidate takes {own.name} only as {offered[own.name].shape}, and the original as {own.shape}."
            )
            findings.record(Edit.checked("resized", summary, "The trials have the candidate's sizes.", [own.name]))
        entries.append(InputOption(name=own.name, shape=list(sizes if len(sizes) > 1 else map(_either, sizes, wanted))))
    return plan_shapes(signature, Options(inputs=entries, dynamic_batch=False))[0]


def _either(size: int | None, own: int | None) -> int | None:
    return size or own


def _outputs_as_run(original: Original, given: GivenModel, shapes: InputShapes) -> list[TensorSpec]:
    """The original's outputs. Where names will not do, they have the sizes of one run, since few files state them."""
    specs = original.signature.outputs
    if len(specs) < 2 or {without_port(s.name) for s in specs} <= {without_port(s.name) for s in given.outputs}:
        return specs
    reference = Reference(original, shapes, {})
    try:
        if prepared := original.input_facts.prepared:
            results = original.run(prepared[0].feed, original.signature.output_names)
        else:
            generator = TrialGenerator(reference, usages(given.analysed, original.input_facts))
            results = generator.first(shapes.new_batch or 1).first.expected
    except (NothingRuns, RunError):
        return specs
    return [spec.model_copy(update={"shape": list(results[spec.name].shape)}) for spec in specs]
