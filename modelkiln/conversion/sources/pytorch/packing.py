"""Find out by running what a model that packs sequences takes: which lengths, and which batch sizes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.original import Lengths
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import BATCH, Array
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.first_run import run_program
from modelkiln.conversion.sources.pytorch.program import Program

_NOTICEABLE = 1e-3  # Of an output's largest value.


def with_free_batch(
    program: Program,
    inputs: list[TensorSpec],
    examples: Sequence[torch.Tensor],
    axes: Mapping[str, int],
    context: Context,
) -> list[TensorSpec]:
    """The inputs of a trace, with its batch free if the trace itself takes others and keeps their examples apart.

    The usual proof, which runs it at its own batch size only, cannot work: sorted lengths must stay sorted, and the
    results are as long as the longest sequence of their batch.
    """
    places = [axes.get(spec.name, 0) for spec in inputs]
    sizes = {spec.shape[axis] if spec.shape else None for spec, axis in zip(inputs, places, strict=True)}
    own = sizes.pop()
    if sizes or not isinstance(own, int) or context.options.dynamic_batch is False:
        return inputs
    random = torch.Generator().manual_seed(0)
    larger = [each.index_select(axis, torch.arange(own + 1) % own) for each, axis in zip(examples, places, strict=True)]
    larger = [torch.rand(x.shape, generator=random).to(x.dtype) if x.is_floating_point() else x for x in larger]
    try:
        alone = run_program(program, [x.narrow(axis, 0, 1).clone() for x, axis in zip(larger, places, strict=True)])
        together = run_program(program, larger)
    except RunError:
        return inputs
    if not all(map(_starts_with, together.values(), alone.values())):
        return inputs
    summary = f"The batch was traced at {own}; made it free, and checked it against the file at other sizes."
    evidence = "The file takes other batch sizes, and gives an example the same results in a batch as alone."
    context.findings.record(Edit.checked("batch_freed", summary, evidence, [spec.name for spec in inputs]))
    shapes = (
        [BATCH if at == axis else size for at, size in enumerate(spec.shape or ())]
        for spec, axis in zip(inputs, places, strict=True)
    )
    return [spec.model_copy(update={"shape": shape}) for spec, shape in zip(inputs, shapes, strict=True)]


def _starts_with(whole: Array, part: Array) -> bool:
    start = whole[tuple(map(slice, part.shape))] if whole.ndim == part.ndim else whole
    return start.shape == part.shape and np.allclose(start, part, 0, _NOTICEABLE * np.abs(whole).max(initial=0), True)


def length_inputs(program: Program, signature: Signature, examples: Sequence[torch.Tensor]) -> dict[str, Lengths]:
    """The time axis is the longest of the sequences' axes that the program takes as a length."""
    graph, names, found = program.dataflow().graph, signature.input_names, dict[str, Lengths]()

    def runs(position: int, lengths: torch.Tensor) -> bool:
        tensors = [each.clone() for each in examples]
        tensors[position].view(-1).copy_(lengths)
        try:
            run_program(program, tensors)
        except RunError:
            return False
        return True

    for call in (call for call in graph.all_calls() if call.operator == "_pack_padded_sequence"):
        counts, data = (
            [graph.inputs.index(value) for value in graph.inputs_behind(call.arguments[name])]
            for name in ("lengths", "input")
        )
        axes = [
            (examples[at].shape[axis], names[at], axis)
            for at in data
            for axis in range(examples[at].dim())
            if axis != signature.batch_axes.get(names[at], 0)
        ]
        for at in (at for at in counts if _may_be_lengths(examples[at]) and names[at] not in found):
            longest_first = sorted(axes, key=lambda entry: -entry[0])
            if time := next((entry for entry in longest_first if runs(at, torch.tensor(entry[0]))), None):
                rising = torch.full([len(examples[at])], time[0])
                rising[0] = (time[0] + 1) // 2
                found[names[at]] = Lengths(*time[1:], are_sorted=len(rising) < 2 or not runs(at, rising))
    return found


def _may_be_lengths(example: torch.Tensor) -> bool:
    return example.dim() > 0 and example.shape[1:] in ((), (1,)) and example.dtype != torch.bool
