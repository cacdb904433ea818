"""Write what a conversion made, and describe it in the report."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import SAMPLES_SOURCE, Findings, Provenance, Report, StatePair, Validation
from modelkiln.contract.steps import INITIAL_STATE, METADATA_PREFIX, ORIGINAL_GRAPH, TRIALS, Workspace
from modelkiln.contract.versions import library_versions
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.core import onnx_files, trial_files
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import File, Kind

_TENSORFLOW_GRAPHS = (Kind.SAVED_MODEL, Kind.META_GRAPH, Kind.FROZEN_GRAPH, Kind.BARE_GRAPH)
_LARGEST_DRAWN = 2**27


def record_provenance(found: FoundModel, workspace: Workspace, report: Report) -> None:
    files = {file.name: file.path for file in found.files}
    sources = {name: _sha256(path) for name, path in files.items()}
    if digests := [_sha256(path) for path in sorted(workspace.samples.rglob("*")) if path.is_file()]:
        sources[SAMPLES_SOURCE] = hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
    report.provenance = Provenance(sources=dict(sorted(sources.items())), versions=library_versions())


def keep_original_graph(found: FoundModel, workspace: Workspace) -> None:
    """Deliver a TensorFlow graph that came in an archive, where no viewer could get at it."""
    path = found.main.path
    is_unpacked = not path.is_relative_to(workspace.upload)
    if found.main.kind in _TENSORFLOW_GRAPHS and is_unpacked and path.stat().st_size < _LARGEST_DRAWN:
        shutil.copyfile(path, workspace.output / ORIGINAL_GRAPH)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, so that a process that is killed leaves no half of an artifact."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.rename(path)


def describe(signature: Signature, findings: Findings) -> None:
    """State the inputs, the outputs and the state that the result will have."""
    state = signature.state
    findings.inputs = [*signature.inputs, *(piece.spec for piece in state)]
    findings.outputs = [*signature.outputs, *(piece.output_spec for piece in state)]
    findings.state = [StatePair(input=piece.input, output=piece.output) for piece in state]
    if state:
        names = [piece.input for piece in state]
        summary = (
            f"The model keeps state between calls, so the result also takes {listed(names, limit=4)}. Begin with "
            f"{INITIAL_STATE}, and feed back the outputs that `report.state` names."
        )
        evidence = "Both models run a sequence of calls. The original keeps its state, and the result has it fed back."
        findings.record(Edit.checked("state", summary, evidence, names))


def deliver(result: ValidatedModel, options: Options, report: Report, folder: Path) -> None:
    """Move model.onnx into the folder, store its trials beside it, and describe it in the report."""
    model, shapes = result.file.model, result.shapes
    report.warnings += result.doubts
    report.validation, report.optimisation = result.validation, result.optimisation
    report.opset = opset_of(model) or report.opset
    report.inputs, report.outputs = input_specs(model), output_specs(model)
    deliver_model(result.file.path, report.validation, options, report, folder)
    if shapes.state:
        sizes = {BATCH: shapes.new_batch or 1}
        trial_files.write_arrays(folder / INITIAL_STATE, {each.input: each.first_value(sizes) for each in shapes.state})
    if result.trials:
        trial_files.write(folder / TRIALS, [*result.stored_trials, *result.differing_trials])


def deliver_companions(companions: Mapping[str, File], folder: Path) -> None:
    """Copy the uploaded files that a user of the model needs too, such as a tokenizer's."""
    for name, file in companions.items():
        shutil.copyfile(file.path, folder / name)


def deliver_model(path: Path, validation: Validation, options: Options, report: Report, folder: Path) -> None:
    assert report.provenance
    facts = {
        "sources": report.provenance.sources,
        "versions": report.provenance.versions,
        "options": options.of_the_model(),
    }
    facts |= {"state": {pair.input: pair.output for pair in report.state}} if report.state else {}
    ours = {name: json.dumps(value, sort_keys=True) for name, value in facts.items()}
    ours |= {"format": str(report.format), "validation": validation.verdict}
    onnx_files.add_metadata(path, {METADATA_PREFIX + name: value for name, value in ours.items()})
    onnx_files.move(path, folder)
