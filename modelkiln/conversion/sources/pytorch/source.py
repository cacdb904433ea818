"""Load a PyTorch upload. The original and the exporter each open it for themselves."""

import contextlib

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.batch_axes import recurrent_batch_axes
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.recognise.found import FoundModel, Kind
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.exported_program import ExportedProgram
from modelkiln.conversion.sources.pytorch.exporter import TorchExporter
from modelkiln.conversion.sources.pytorch.first_run import first_run, with_what_was_asked
from modelkiln.conversion.sources.pytorch.original import TorchOriginal
from modelkiln.conversion.sources.pytorch.program import Program
from modelkiln.conversion.sources.pytorch.safety import refuse_unsafe_export, refuse_unsafe_torchscript
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def load(found: FoundModel, context: Context) -> Source:
    options, findings, is_script = context.options, context.findings, found.main.kind is Kind.TORCHSCRIPT
    (refuse_unsafe_torchscript if is_script else refuse_unsafe_export)(found.main)

    def open_program() -> Program:
        return TorchScript(found.main) if is_script else ExportedProgram(found.main)

    program = open_program()
    findings.operators = dict(program.operators.most_common())
    if program.was_training:
        summary = f"Put the {'module' if is_script else 'program'} in eval mode; it was saved in training mode."
        evidence = "Its modules or its operators have their training flag set."
        findings.record(Edit.inferred("inference_mode", summary, evidence).on_both_sides())
    findings.inputs = [spec.model_copy(update={"dtype": spec.dtype or "float32"}) for spec in program.inputs]

    inputs, examples, results = first_run(program, with_what_was_asked(program.inputs, options))
    names = [name + "_output" * any(name == spec.name for spec in inputs) for name in results]
    specs = {
        name: TensorSpec(name=name, dtype=array.dtype.name, shape=None)
        for name, array in zip(names, results.values(), strict=True)
    }
    asked = dict.fromkeys(match_name(name, specs, "output") for name in options.outputs)
    outputs = [specs[name] for name in asked or specs]
    exporter = TorchExporter(open_program(), Signature(inputs, outputs), names, examples, options.opset)

    batch_axes: dict[str, int] = {}
    if _RECURRENT & program.operators.keys():
        with contextlib.suppress(ExportError):
            sizes = {spec.name: list(example.shape) for spec, example in zip(inputs, examples, strict=True)}
            batch_axes = recurrent_batch_axes(exporter.export(sizes, exporter.choose_opset(None), ()).model)
    relaxed = RelaxedShapes(inputs, options, batch_axes)
    signature = Signature(relaxed.inputs, outputs, batch_axes, relaxed.saved_shapes)
    return Source(TorchOriginal(program, signature, names), exporter)
