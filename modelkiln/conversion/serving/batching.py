"""Whether Triton may join several callers' requests into one batch."""

from collections import deque
from collections.abc import Iterator

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import TritonOptions
from modelkiln.contract.report import Report
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.row_independence import rows_are_independent
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.core.trial import Call, calls_of

_GENERATED_ROWS = 3


def leads_with_the_batch(report: Report) -> bool:
    """Whether every input and output has the same free first axis, and has it nowhere else."""
    leading = {(spec.shape or [0])[0] for spec in (*report.inputs, *report.outputs)}
    elsewhere = {size for spec in (*report.inputs, *report.outputs) for size in (spec.shape or [])[1:]}
    return len(leading) == 1 and isinstance(next(iter(leading)), str) and leading.isdisjoint(elsewhere)


def check_rows(result: ValidatedModel, report: Report) -> bool | None:
    """Whether each example's results are what it would get alone. None if it has no batch, or that cannot be shown."""
    if not (result.runner and result.has_passed and leads_with_the_batch(report)):
        return None
    if result.shapes.own_batch == 1:  # Its batches were compared with the original's single examples.
        return True

    def calls() -> Iterator[Call]:
        yield from calls_of(result.trials) if not result.shapes.state else _with_their_state(result)
        # One sample makes batches of copies, which would hide any mixing.
        sizes = {name: [_GENERATED_ROWS, *array.shape[1:]] for name, array in result.trials[0].first.feed.items()}
        for style in () if result.shapes.state else (values.UNIT, *values.CAUTIOUS):
            yield Call(values.generate(report.inputs, sizes, result.candidate.usages, style, seed=0), {})

    return rows_are_independent(result.runner, calls(), [spec.name for spec in report.inputs])


def _with_their_state(result: ValidatedModel) -> Iterator[Call]:
    """The last call of each trial, by when each row has a state of its own."""
    assert result.runner
    for trial in result.trials:
        (feed,) = deque(result.runner.loop.graph_feeds(trial.feeds), maxlen=1)
        yield Call(feed, {})


def wants_dynamic_batching(report: Report, options: TritonOptions, obstacle: str | None = None) -> bool:
    """Whether to turn it on. `obstacle` is the backend's own reason, if any, not to batch a model that has a batch."""
    if options.dynamic_batching is False:
        return False
    is_batched = leads_with_the_batch(report)
    if not is_batched:
        obstacle = "not every input and output leads with the same free batch"
    elif report.independent_rows is False:
        obstacle = "an example's results depend on the others in its batch"
    if obstacle and options.dynamic_batching:
        message = f"Triton cannot batch requests for this model: {obstacle}."
        raise ModelkilnError("invalid_options", message, "Leave `triton.dynamic_batching` out.")
    if not obstacle and report.independent_rows is None and not options.dynamic_batching:
        obstacle = (
            "the examples of a batch could not be shown to be independent. "
            "Set `triton.dynamic_batching` to turn it on anyway"
        )
    if obstacle and is_batched and (said := f"Triton's dynamic batching is off: {obstacle}.") not in report.decisions:
        report.decisions.append(said)
    return not obstacle
