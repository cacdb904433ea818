"""Load a PyTorch upload. The original and the exporter each open it for themselves."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.batch_axes import recurrent_batch_axes
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.original import InputFacts, Lengths
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.recognise.found import FoundModel, Kind
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow
from modelkiln.conversion.sources.pytorch.analysis.input_facts import compared_constants, offset_inputs
from modelkiln.conversion.sources.pytorch.analysis.rounding import rounding_of, rounds_activations
from modelkiln.conversion.sources.pytorch.analysis.state import possible_state, updated_inputs
from modelkiln.conversion.sources.pytorch.analysis.training import random_operators
from modelkiln.conversion.sources.pytorch.exported_program import ExportedProgram
from modelkiln.conversion.sources.pytorch.exporter import TorchExporter, with_state_as_io
from modelkiln.conversion.sources.pytorch.first_run import authors_example, first_run, input_edits, with_what_was_asked
from modelkiln.conversion.sources.pytorch.libraries import provide_operators
from modelkiln.conversion.sources.pytorch.memory import Memory
from modelkiln.conversion.sources.pytorch.mode_choice import choose_switches
from modelkiln.conversion.sources.pytorch.original import TorchOriginal
from modelkiln.conversion.sources.pytorch.packing import length_inputs, with_free_batch
from modelkiln.conversion.sources.pytorch.program import Program, result_leaves
from modelkiln.conversion.sources.pytorch.recordings import recording_edits
from modelkiln.conversion.sources.pytorch.safety import refuse_unsafe_export, refuse_unsafe_torchscript
from modelkiln.conversion.sources.pytorch.state.explicit import make_state_explicit
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript
from modelkiln.conversion.sources.pytorch.weights import other_weights, replace_weights

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "quantized_lstm", "quantized_gru"}


def load(found: FoundModel, context: Context) -> Source:
    options, findings, is_script = context.options, context.findings, found.main.kind is Kind.TORCHSCRIPT
    (refuse_unsafe_torchscript if is_script else refuse_unsafe_export)(found.main)
    findings.record(*provide_operators(found.main))

    def open_program() -> Program:
        asked = [entry.name for entry in options.inputs]
        return TorchScript(found.main, asked) if is_script else ExportedProgram(found.main)

    program = open_program()
    findings.operators = _operators(program.dataflow())
    findings.inputs = [spec.model_copy(update={"dtype": spec.dtype or "float32"}) for spec in program.inputs]
    findings.record(*program.unused_parts())
    edited, is_eval = open_program(), options.inference_mode is not False
    replace_weights([program, edited], weights := other_weights(found, program, context))

    edited.resolve_flags(is_eval)
    switches = choose_switches(edited, context)
    edited.switch_off(switches)
    program.as_reference(is_eval, switches)
    flow = edited.dataflow()
    possible = possible_state(flow)
    program.memory = Memory(program, [value.name for value in possible])

    inputs, examples, results = first_run(program, with_what_was_asked(program.inputs, options))
    findings.record(*input_edits(program, inputs, examples, options))
    if updated := [inputs[position].name for position in updated_inputs(flow)]:
        findings.record(_lost_update(updated))
    names = [name + "_output" * any(name == spec.name for spec in inputs) for name in results]
    specs = {
        name: TensorSpec(name=name, dtype=array.dtype.name, shape=None)
        for name, array in zip(names, results.values(), strict=True)
    }
    asked = dict.fromkeys(match_name(name, specs, "output") for name in options.outputs)
    outputs = [specs[name] for name in asked or specs]
    state = make_state_explicit(edited, possible, inputs, examples, names, context)
    program.memory.restore()
    program.memory, inputs = Memory(program, state.attributes), state.inputs
    exported, given = with_state_as_io(Signature(inputs, outputs, state=state.pieces)), [*examples, *state.examples]
    exporter = TorchExporter(edited, exported, [*names, *state.output_names], given, context)

    batch_axes: dict[str, int] = {}
    if _RECURRENT & findings.operators.keys():
        with contextlib.suppress(ExportError):
            sizes = {spec.name: list(example.shape) for spec, example in zip(exported.inputs, given, strict=True)}
            batch_axes = recurrent_batch_axes(exporter.export(sizes, exporter.choose_opset(None), ()).model)
    pieces = state.with_batch_axes(batch_axes)
    batch_axes = {spec.name: batch_axes[spec.name] for spec in inputs if spec.name in batch_axes}
    if "_pack_padded_sequence" in findings.operators:
        inputs = with_free_batch(program, inputs, examples, batch_axes, context)
    relaxed = RelaxedShapes(inputs, options, batch_axes)
    findings.record(*recording_edits(program, inputs, examples, relaxed.saved_shapes))
    if not _are_all_fixed(program, options):
        findings.record(*program.size_limits())
    signature = Signature(relaxed.inputs, outputs, batch_axes, relaxed.saved_shapes, state=pieces)
    findings.record(*program.kernels.edits() if program.kernels else ())
    if rounds_activations(flow):
        findings.record(*_real_results(program, examples, names))
    input_facts = _input_facts(program, inputs, length_inputs(program, signature, examples))

    weights = weights if pieces else {}  # Only a model with state is opened again, so no other keeps this copy.

    def reopen() -> Program:
        replace_weights([again := open_program()], weights)
        again.as_reference(is_eval, switches)
        again.memory = Memory(again, state.attributes)
        return again

    original = TorchOriginal(program, signature, names, reopen)
    original.input_facts = input_facts
    original.rounding, original.random_operators = rounding_of(flow, signature, names), random_operators(flow)
    return Source(original, exporter)


def _are_all_fixed(program: Program, options: Options) -> bool:
    """Whether `inputs` fixes every size but the batch."""
    fixed = [
        entry for entry in options.inputs if entry.shape and all(isinstance(size, int) for size in entry.shape[1:])
    ]
    return len(fixed) == len(program.inputs)


def _operators(flow: Dataflow) -> dict[str, int]:
    return dict(Counter(call.name for call in flow.graph.all_calls() if call.library != "prim").most_common())


def _lost_update(names: list[str]) -> Edit:
    summary = (
        f"The model writes to its input {listed(names)} in place, and an ONNX model leaves its inputs as they are. If "
        "the next call needs what was written, make forward() return it."
    )
    return Edit.assumed("output_choice", summary, "What it writes there comes from another input.", names)


def _real_results(program: Program, examples: list[torch.Tensor], names: list[str]) -> Iterator[Edit]:
    with torch.no_grad():
        results = zip(names, result_leaves(program.call([each.clone() for each in examples])), strict=True)
    if quantised := [name for name, (_, tensor) in results if tensor.is_quantized]:
        summary = f"The model returns {listed(quantised)} quantised. The ONNX model returns the dequantised values."
        yield Edit.inferred("quantisation", summary, "ONNX has no quantised type.", quantised).on_both_sides()


def _input_facts(program: Program, inputs: list[TensorSpec], lengths: Mapping[str, Lengths]) -> InputFacts:
    flow, names, example = program.dataflow(), [spec.name for spec in inputs], authors_example(program, inputs)
    arrays = {name: tensor.numpy() for name, tensor in zip(names, example, strict=True)} if example else None
    return InputFacts(compared_constants(flow), offset_inputs(flow, names), arrays, lengths=lengths)
