"""The job's side: a source whose original and exporter are in the host."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType

import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ALLOW_CODE, ModelkilnError, gist, listed
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import PREPROCESSING_FILES
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.tensors import Shapes, Tensors
from modelkiln.conversion.hosting.messages import Description, Exported, Load, Request, Results
from modelkiln.conversion.hosting.process import HostLauncher, HostProcess
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources import format_for
from modelkiln.conversion.sources.interface import Context, Export, Exporter, Source
from modelkiln.conversion.sources.uploaded_code import python_files


@contextlib.contextmanager
def hosted_source(found: FoundModel, context: Context, hosts: HostLauncher | None) -> Iterator[Source]:
    """The source of a job that has the option `code`. Its host lives for as long as the context."""
    options, findings = context.options, context.findings
    format_for(found, options)
    if not hosts:
        hint = f"{ALLOW_CODE} On your own machine, `modelkiln convert` needs only the option `code`."
        raise ModelkilnError(
            "unsafe_model", "`code` asks to run uploaded code, which this service does not allow.", hint
        )
    findings.ran_code = True
    with contextlib.closing(HostProcess(hosts, findings)) as host:
        described = host.call(Load(found, options.as_given(), context.limits, context.samples, Findings()), Description)
        files = {file.name: file for file in (*found.others, *found.files)}
        found.also_read.extend(files[name] for name in described.also_read if name in files)
        names = [file.name for file in python_files(found) if file in found.files] or [found.main.name]
        summary = (
            f"Ran the uploaded code of {listed(names)} in a separate process, and compared the results outside it."
        )
        findings.record(Edit.asked("code", summary, "code", names))
        companions = {
            name: files[own]
            for name, own in described.companions.items()
            if name in PREPROCESSING_FILES and own in files
        }
        yield Source(_HostedOriginal(host, described), _HostedExporter(host, described), companions)


@dataclass(frozen=True)
class _HostedUpload:
    host: HostProcess

    def reset(self) -> None:
        self.host.call(Request("reset_untouched", []), NoneType)

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self.host.call(Request("run_untouched", [feed, list(names)]), Results).tensors


class _HostedOriginal(Original):
    def __init__(self, host: HostProcess, described: Description) -> None:
        self._host, self._described = host, described
        self.signature, self.rounding, self.input_facts = described.signature, described.rounding, described.input_facts
        self.random_operators, self.why_it_cannot_run = described.random_operators, described.why_it_cannot_run

    def reset(self) -> None:
        self._host.call(Request("reset", []), NoneType)

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self._host.call(Request("run", [feed, list(names)]), Results).tensors

    def untouched(self) -> Untouched | None:
        causes = self._host.call(Request("load_untouched", []), list[str | None])
        return Untouched(_HostedUpload(self._host), causes[0]) if causes else None

    def intermediates(self) -> Mapping[str, str]:
        return self._described.intermediates

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self._described.upstream.get(output, ())


class _HostedExporter(Exporter):
    def __init__(self, host: HostProcess, described: Description) -> None:
        self._host, self.optimisations, self.fusions = host, described.optimisations, described.fusions

    def choose_opset(self, asked: int | None) -> int:
        return self._host.call(Request("choose_opset", [asked]), int)

    def can_expose(self, intermediate: str) -> bool:
        return self._host.call(Request("can_expose", [intermediate]), bool)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        made = self._host.call(Request("export", [shapes, opset, list(steps), list(exposed)]), Exported)
        unoptimised = self._read(made.unoptimised) if made.unoptimised else None
        return Export(self._read(made.model), unoptimised, made.edits, made.branches)

    def _read(self, path: Path) -> ir.Model:
        """Read a model wholly into memory, so that the host cannot change it once it has been checked."""
        try:
            return ir.external_data.load_to_model(ir.load(self._host.folder / path.relative_to(self._host.folder)))
        except MemoryError:
            raise
        except Exception as error:  # The file may hold anything.
            message = f"The export of the uploaded code cannot be read: {gist(error)}"
            raise ExportError("unsafe_model", message, "Upload only code that defines the model.") from error
