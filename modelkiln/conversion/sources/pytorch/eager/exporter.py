"""Export a module by whichever way of recording it holds all that its code does."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Shapes, Tensors, tiled
from modelkiln.conversion.core.time_limit import TimeIsUp, time_limit
from modelkiln.conversion.sources.interface import Context, Export, Exporter
from modelkiln.conversion.sources.pytorch.eager import recording
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, as_tensors
from modelkiln.conversion.sources.pytorch.eager.python_reads import PythonRead
from modelkiln.conversion.sources.pytorch.eager.state import unseen_state
from modelkiln.conversion.sources.pytorch.eager.trace_limits import TraceLimits, differing_branches, trace_limits
from modelkiln.conversion.sources.pytorch.exporter import TorchExporter, exporter_refusal
from modelkiln.conversion.sources.pytorch.program import Exportable

_TORCHSCRIPT = "the export through TorchScript"

_log = logging.getLogger(__name__)


class EagerExporter(Exporter):
    """An exporter that traces the module, which is several times as quick as torch.export.

    `result_names` has a name for each tensor that it returns. The two `examples` differ in every free size.
    """

    fusions = (_TORCHSCRIPT,)

    def __init__(
        self,
        model: EagerModel,
        signature: Signature,
        result_names: Sequence[str],
        examples: Sequence[Tensors],
        context: Context,
    ) -> None:
        self._model, self._signature, self._result_names = model, signature, result_names
        self._examples, self._context = examples, context
        self._last: tuple[str, Export | ExportError] | None = None  # Each export holds a copy of the weights.

    def choose_opset(self, asked: int | None) -> int:
        return asked or DEFAULT_OPSET

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        key = repr((shapes, opset, _TORCHSCRIPT in steps))
        if not self._last or self._last[0] != key:
            self._last = None
            try:
                self._last = key, self._export(shapes, opset, _TORCHSCRIPT in steps)
            except ExportError as error:
                self._last = key, error
        if isinstance(made := self._last[1], ExportError):
            raise made
        return replace(made, model=made.model.clone())

    def _export(self, shapes: Shapes, opset: int, may_use_torchscript: bool) -> Export:
        example, other = (_fitted(each, shapes) for each in self._examples)
        pairs = (pair for name in shapes for pair in zip(example[name].shape, other[name].shape, strict=True))
        free_sizes = {size for size, second in pairs if size != second}
        with _as_export_errors():
            traced, reads = recording.trace(self._model, example)
            limits = trace_limits(reads, free_sizes, lambda: recording.trace(self._model, other)[1])
        branches = [*limits.about_values(), *limits.about_errors(), *limits.about_keys(), *limits.about_branches()]
        inputs = InputShapes({name: [*shape] for name, shape in shapes.items()})
        to_try = limits.to_try(inputs.axis_sizes({name: array.shape for name, array in example.items()}))

        def through(program: Exportable, lacks: Sequence[Edit]) -> Export:
            tensors = list(as_tensors(example).values())
            exporter = TorchExporter(program, self._signature, self._result_names, tensors, self._context)
            return replace(exporter.export(shapes, opset, ()), edits=lacks, branches=to_try)

        def by_compiling() -> Export:
            program = recording.as_program(recording.script(self._model), list(shapes))
            return through(program, unseen_state(program))

        def by_tracing() -> Export:
            return through(recording.as_program(traced, ()), [*branches, *limits.about_sizes()])

        def by_capturing() -> Export:
            if free_sizes and self._signature.usual_sizes:
                self._refuse_size_logic(example, inputs, reads, limits)
            # Its reasoning about sizes may go on for hours.
            with time_limit(self._context.limits.trial_seconds if free_sizes else 0):
                return through(recording.Captured(self._model, example, shapes), branches)

        ways = [by_capturing, by_tracing] if limits.on_sizes and not limits.on_values else [by_tracing, by_capturing]
        ways[:0] = [by_compiling] * bool(limits.on_values and self._model.is_called_in_order)
        failures = {}
        for way in ways if may_use_torchscript else [by_capturing]:
            _log.info("Recording the model %s", way.__name__.replace("_", " "))
            try:
                with _as_export_errors():
                    return way()
            except ExportError as error:
                failures[way] = error
        raise failures.get(by_tracing) or failures[by_capturing]

    def _refuse_size_logic(
        self, example: Tensors, inputs: InputShapes, reads: Sequence[PythonRead], limits: TraceLimits
    ) -> None:
        """Spare torch.export code that follows the sizes in Python, where the usual ones can be fixed instead."""
        usual = inputs.with_sizes(self._signature.usual_sizes)
        places = limits.on_sizes or differing_branches(
            reads, recording.trace(self._model, _fitted(example, usual.shapes))[1]
        )
        if places:
            message = f"The code does something else at other sizes, in {listed(places, 4)}."
            raise ExportError("unsupported_op", message, "Fix the sizes in `inputs`.")


@contextlib.contextmanager
def _as_export_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ExportError):
        raise
    except ModelkilnError as error:
        raise ExportError("unsupported_op", error.failure.message, error.failure.hint) from error
    except TimeIsUp as error:
        message = "torch.export did not finish with the model's free sizes in time."
        raise ExportError(
            "limit_exceeded", message, "Fix those sizes in `inputs`, or raise MODELKILN_TRIAL_SECONDS."
        ) from error
    except Exception as error:  # Recording raises whatever the model's code trips over.
        raise exporter_refusal(error) from error


def _fitted(example: Tensors, shapes: Shapes) -> Tensors:
    def sizes(name: str) -> list[int]:
        return [
            size if isinstance(size, int) else own for size, own in zip(shapes[name], example[name].shape, strict=True)
        ]

    return {name: tiled(example[name], sizes(name)) for name in shapes}
