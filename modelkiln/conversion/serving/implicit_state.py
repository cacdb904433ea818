"""Whether Triton can keep a model's state, and the values that it then begins each sequence with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelkiln.contract.errors import listed
from modelkiln.contract.report import Report, TensorSpec
from modelkiln.contract.steps import INITIAL_STATE
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core import trial_files
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.state_loop import StateLoop
from modelkiln.conversion.core.tensors import BATCH, Array
from modelkiln.conversion.serving.repository import ServedState


def _as_triton_begins(initial: Array, shape: Sequence[int | str | None]) -> Array:
    """Triton gives each free axis the size 1 in a first call, whatever `initial_state` says."""
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    return initial if initial.size else np.zeros(sizes, initial.dtype)


def check_implicit_state(result: ValidatedModel, tolerance: Tolerance, report: Report) -> bool:
    """Whether the model is right from the first values that Triton can give it. If not, a decision says so."""
    shapes, runner = result.shapes, result.runner
    if not (shapes.state and runner):
        return False
    begun = [replace(piece, initial=_as_triton_begins(piece.initial, piece.shape)) for piece in shapes.state]
    unfit = [piece.input for piece in begun if piece.initial.dtype == object or not _has_one_entry(piece)]
    if not unfit and (empty := [piece.input for piece in shapes.state if not piece.initial.size]):
        # Only a decoder is made to ignore that entry. At a padded place its results mean nothing, and may differ.
        mask = shapes.history_mask
        trials = [trial for trial in result.trials if mask and trial.first.feed[mask].all()]
        loop = StateLoop(runner.run, replace(shapes, state=begun))
        unfit = [] if trials and not check(None, loop, trials, tolerance).mismatch else empty
    if unfit:
        report.decisions.append(
            f"Triton cannot give {listed(unfit, limit=4)} its first value, so it does not keep this model's state. "
            "The client sends the state with each request, and gets it back."
        )
    return not unfit


def _has_one_entry(piece: State) -> bool:
    sizes = zip(piece.shape, piece.initial.shape, strict=True)
    return all(own == 1 for size, own in sizes if isinstance(size, str) and size != BATCH)


def served_state(folder: Path, inputs: Sequence[TensorSpec], report: Report) -> list[ServedState]:
    """The state of a model with these inputs. `folder` has its first values."""
    initial, specs = trial_files.read_arrays(folder / INITIAL_STATE), {spec.name: spec for spec in inputs}
    return [
        ServedState(
            specs[pair.input], pair.output, _as_triton_begins(initial[pair.input], specs[pair.input].shape or ())
        )
        for pair in report.state
    ]
