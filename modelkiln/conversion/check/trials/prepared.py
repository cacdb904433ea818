"""Make trials of the inputs that an upload's own tokenizer or processor has prepared."""

import logging
from collections.abc import Sequence

from modelkiln.conversion.check.reference import NotRowByRow, Reference
from modelkiln.conversion.check.trials.generation import NothingRuns
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import BATCH, tiled
from modelkiln.conversion.core.trial import Trial

_log = logging.getLogger(__name__)


def prepared_trials(reference: Reference, batches: Sequence[int]) -> list[Trial]:
    """A trial for each feed that the original takes, cut or repeated along the axes that the result fixes."""
    shapes, trials, refusal = reference.shapes, [], None
    for number, prepared in enumerate(reference.original.input_facts.prepared):
        sizes = shapes.axis_sizes({name: array.shape for name, array in prepared.feed.items()})
        is_ours_to_choose = shapes.own_batch or len(set(batches)) == 1
        batch = batches[number % len(batches)] if is_ours_to_choose else sizes.get(BATCH, 1)
        wanted = shapes.at(sizes | {BATCH: reference.rows_needed(batch)})
        feed = {name: tiled(prepared.feed[name], shape) for name, shape in wanted.items()}
        _log.info("Trying %s at %s", prepared.description, wanted)
        try:
            trials.append(reference.record(prepared.description, batch, feed))
        except NotRowByRow:
            raise
        except RunError as error:
            _log.info("The original refuses that: %s", error)
            refusal = refusal or error
    if not trials:
        raise NothingRuns(str(refusal))
    return trials
