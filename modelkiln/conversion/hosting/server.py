"""The host's side: load the source, with its uploaded code, and answer for its original and its exporter."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import REPORT_IT, Failure, ModelkilnError, gist, out_of_memory
from modelkiln.contract.options import Options
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import ExportError, RunError
from modelkiln.conversion.core.original import Untouched
from modelkiln.conversion.core.tensors import Shapes, Tensors
from modelkiln.conversion.hosting.messages import Description, Exported, Load, Reply, Request, Results, receive, send
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.uploaded_code import causes_of, code_error

_log = logging.getLogger(__name__)


def serve(requests: Connection, replies: Connection, scratch: Path) -> None:
    """Answer until the job closes its end."""
    first = receive(requests, Load)
    host = _Host(first, scratch)
    send(replies, host.reply(host.load))
    while True:
        try:
            request = receive(requests, Request)
        except EOFError:
            return
        send(replies, host.reply(partial(getattr(host, request.method), *request.arguments)))


class _Host:
    _source: Source
    _untouched: Untouched | None

    def __init__(self, request: Load, scratch: Path) -> None:
        self._found, self._drafts = request.found, list[Path]()
        options = Options.model_validate(request.options)
        self._context = Context(options, request.limits, scratch, request.findings, request.samples)

    def reply(self, work: Callable[[], Any]) -> Reply:
        findings = self._context.findings
        try:
            return Reply(findings, work())
        except BaseException as error:  # Uploaded code may raise anything, and may call sys.exit().
            if not isinstance(error, RunError):
                _log.exception("Failed in the process that runs uploaded code")
            raised: Any = type(error).__name__ if isinstance(error, RunError | ExportError) else "ModelkilnError"
            return Reply(findings, raised=raised, failure=self._failure(error))

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, MemoryError):
            return out_of_memory("The uploaded code ran out of memory.")
        error = next(
            (each for each in reversed(causes_of(error)) if isinstance(each, ModelkilnError)), error
        )  # Keras wraps it.
        own = code_error(error, self._found, self._context.scratch)
        if isinstance(error, ModelkilnError):
            if not own:
                return error.failure
            if own.failure.code == "missing_files" or error.failure.code == "corrupt_model":
                return own.failure
            place = {key: own.failure.details[key] for key in ("file", "line")}
            message = f"{error.failure.message} That arose in {place['file']}, line {place['line']}."
            return error.failure.model_copy(update={"message": message, "details": error.failure.details | place})
        if own:
            return own.failure
        message = gist(error) if isinstance(error, RunError) else f"The conversion failed: {gist(error)}"
        return Failure(code="internal_error", message=message, hint=REPORT_IT)

    def load(self) -> Description:
        self._source = load_source(self._found, self._context)
        original, exporter = self._source.original, self._source.exporter
        return Description(
            signature=original.signature,
            rounding=original.rounding,
            input_facts=original.input_facts,
            random_operators=original.random_operators,
            why_it_cannot_run=original.why_it_cannot_run,
            intermediates=original.intermediates(),
            upstream={name: original.upstream_of(name) for name in original.signature.output_names},
            optimisations=exporter.optimisations,
            fusions=exporter.fusions,
            companions={name: file.name for name, file in self._source.companions.items()},
            also_read=[file.name for file in self._found.also_read],
        )

    def reset(self) -> None:
        self._source.original.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Results:
        return Results(self._source.original.run(feed, names))

    def load_untouched(self) -> list[str | None]:
        """Nothing if there is no other runner for the upload; else why that one differs, if it does."""
        self._untouched = self._source.original.untouched()
        return [self._untouched.differs_because] if self._untouched else []

    def reset_untouched(self) -> None:
        assert self._untouched
        self._untouched.runner.reset()

    def run_untouched(self, feed: Tensors, names: Sequence[str]) -> Results:
        assert self._untouched
        return Results(self._untouched.runner.run(feed, names))

    def choose_opset(self, asked: int | None) -> int:
        return self._source.exporter.choose_opset(asked)

    def can_expose(self, intermediate: str) -> bool:
        return self._source.exporter.can_expose(intermediate)

    def export(self, shapes: Shapes, opset: int, steps: Sequence[str], exposed: Sequence[str]) -> Exported:
        self._drafts = []  # The job has read them.
        export = self._source.exporter.export(shapes, opset, steps, exposed)
        self._drafts = [onnx_files.save_draft(model) for model in (export.model, export.unoptimised) if model]
        return Exported(self._drafts[0], next(iter(self._drafts[1:]), None), export.edits, export.branches)
