"""Embed the preparation of pictures in the delivered models, and check it in two parts.

The new nodes must give the processor's pixels, but for rounding. The whole must then give what the validated model
gives for those very pixels. One comparison of both together would need a tolerance wide enough to hide a fault.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Report
from modelkiln.contract.steps import MODEL, TRIALS
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.core import onnx_files, trial_files
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.onnx_specs import input_specs
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.core.trial import Call, Trial
from modelkiln.conversion.embed.graph import EmbedRecipePass
from modelkiln.conversion.passes.narrowing import RoundingTwinPass
from modelkiln.conversion.preprocessing.files import needs_preprocess
from modelkiln.conversion.preprocessing.picture_input import PictureInput, picture_input
from modelkiln.conversion.preprocessing.pixel_check import PixelError, trial_pictures
from modelkiln.conversion.preprocessing.preparation import Preparation

_WITHOUT_IT = "Leave `preprocess.embed` out, and prepare the pictures before the call."


def plan_embedding(preparation: Preparation) -> PictureInput:
    """The input whose recipe is to be embedded. It raises if none can be, before any time is spent on the export."""
    if preparation.is_a_stream or preparation.is_a_decoder:
        raise ModelkilnError("invalid_options", "A model with state cannot have `preprocess.embed`.", _WITHOUT_IT)
    target = picture_input(preparation)
    spec, recipe = target.spec, target.recipe
    sides = {
        size for axis, size in zip(target.axes, spec.shape or (), strict=True) if axis in "hw" and isinstance(size, str)
    }
    if tied := [
        each.name for each in preparation.inputs.values() if each is not spec and sides.intersection(each.shape or ())
    ]:
        message = f"{listed(tied)} must have the size of the prepared picture, which the caller would no longer know."
        raise ModelkilnError("invalid_options", message, _WITHOUT_IT)
    if "n" not in target.axes:
        message = f"{spec.name} has the shape {spec.shape}, and `preprocess.embed` needs an axis for the batch."
        raise ModelkilnError("invalid_options", message, _WITHOUT_IT)
    if recipe is None:
        assert target.processor
        message = f"{target.processor.name} does more than the resizing, cropping and scaling that can be embedded."
        raise needs_preprocess(message, f"Give those steps in `preprocess`. Or: {_WITHOUT_IT}", "resize", "scale")
    return target


class Embedder:
    """The maker of the models that take pictures, from the validated ones that lie in `folder`."""

    def __init__(
        self,
        target: PictureInput,
        original: Original,
        result: ValidatedModel,
        tolerance: Tolerance,
        folder: Path,
        seconds: float,
    ) -> None:
        assert target.recipe
        self._target, self._recipe, self._result = target, target.recipe, result
        self._reference = Reference(original, result.shapes, result.candidate.layouts, pins=result.pins)
        self._tolerance, self._folder, self._seconds = tolerance, folder, seconds

    def embed(self, report: Report) -> OnnxRunner:
        """Replace the models and their trials, and return the new model.onnx's runner. A failure changes no file."""
        if not self._result.has_passed or self._result.pins:
            message = "The model is random or could not be checked, so embedded preprocessing cannot be checked either."
            raise ModelkilnError("validation_failed", message, _WITHOUT_IT)
        try:
            calls = list(self._calls())
            error = self._against_the_processor(calls)
            reduced = [report.reduction] if report.reduction else []
            paths = [self._joined(MODEL, calls, self._tolerance, is_narrow=False)]
            for each in reduced:
                tolerance = replace(self._tolerance, loss=LOSS_LIMITS[each.precision])
                paths.append(self._joined(each.artifact, calls, tolerance, is_narrow=each.target != "cpu"))
            trials = [self._as_a_trial(*call) for call in calls]
        except RunOutOfMemory:
            raise
        except (RunError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as fault:
            raise _failure(f"it does not run: {gist(fault)}") from fault
        for path in paths:
            onnx_files.move(path, self._folder)
        trial_files.write(self._folder / TRIALS, trials)
        report.inputs = input_specs(onnx_files.load(self._folder / MODEL))
        report.record(self._edit(error, len(calls)))
        return OnnxRunner(self._folder / MODEL, self._seconds)

    def _calls(self) -> Iterator[tuple[Array, Tensors]]:
        """Batches of pictures, each with the validated model's feed that the new nodes make of it."""
        name, recipe, usual = self._target.spec.name, self._recipe, self._result.trials[0].first.feed
        alone = EmbedRecipePass(self._target, alone=True)(self._result.file.model).model
        runner, own = (
            OnnxRunner(onnx_files.save_draft(alone), self._seconds),
            dict(zip(self._target.axes, usual[name].shape, strict=True)),
        )
        for picture in (each.convert(recipe.mode) for each in trial_pictures(recipe)):
            picture = picture if recipe.resize or recipe.crop else picture.resize((own["w"], own["h"]))
            batch = np.stack([np.roll(np.atleast_3d(np.asarray(picture)), 11 * row, axis=1) for row in range(own["n"])])
            (prepared,) = runner.run({name: batch}, runner.output_names).values()
            yield batch, usual | {name: prepared}

    def _against_the_processor(self, calls: list[tuple[Array, Tensors]]) -> PixelError:
        target = self._target
        theirs = [
            target(Image.fromarray(np.squeeze(row, -1) if row.shape[-1] == 1 else row))
            for batch, _ in calls
            for row in batch
        ]
        ours = [
            np.moveaxis(row, 0, -1) if target.axes == "nchw" else np.atleast_3d(row)
            for _, feed in calls
            for row in feed[target.spec.name]
        ]
        error = PixelError.between(ours, theirs, self._recipe)
        if not error.is_rounding:
            raise _failure(f"its pixels are up to {error.largest:.3g} steps of 255 from those of {self._peer}")
        return error

    def _joined(self, name: str, calls: list[tuple[Array, Tensors]], tolerance: Tolerance, *, is_narrow: bool) -> Path:
        """The file of one delivered model with the new nodes, once it has agreed with that model."""
        plain = self._session(self._folder / name, is_narrow)
        trials = [self._trial(batch, feed, plain.run(feed, plain.output_names)) for batch, feed in calls]
        del plain  # Its weights need not be held twice.
        path = onnx_files.save_for_delivery(
            EmbedRecipePass(self._target)(onnx_files.load(self._folder / name)).model, name
        )
        onnx.checker.check_model(path, full_check=True)
        if mismatch := check(None, self._session(path, is_narrow), trials, tolerance).mismatch:
            raise _failure(f"{name} gives other results with it: {mismatch}")
        return path

    def _session(self, path: Path, is_narrow: bool) -> OnnxRunner:
        """ONNX Runtime has no kernels for bf16, so a model for TensorRT runs as a twin that rounds as it would."""
        if not is_narrow:
            return OnnxRunner(path, self._seconds)
        twin = RoundingTwinPass()(onnx_files.load(path)).model
        return OnnxRunner(onnx_files.save_draft(twin), self._seconds, literal=True)

    def _as_a_trial(self, batch: Array, feed: Tensors) -> Trial:
        """A trial to store, with the original's own outputs."""
        padded = self._reference.padded(self._result.trials[0].first.original_feed)
        name = self._target.spec.name
        padded[name] = feed[name].take(range(len(padded[name])), 0, mode="wrap")
        return self._trial(batch, feed, self._reference.record("pictures", len(batch), padded).first.expected)

    def _trial(self, batch: Array, feed: Tensors, expected: Tensors) -> Trial:
        description = f"a picture of {batch.shape[1]} by {batch.shape[2]}"
        return Trial(description, [Call(feed | {self._target.spec.name: batch}, expected, len(batch))])

    @property
    def _peer(self) -> str:
        return self._target.processor.name if self._target.processor else "Pillow"

    def _edit(self, error: PixelError, count: int) -> Edit:
        name, recipe = self._target.spec.name, self._recipe
        kind = "grey" if recipe.channels == "gray" else "RGB"
        summary = f"{name} takes uint8 {kind} pictures, with their channels last. In the model they are {recipe}."
        evidence = (
            f"On {count} pictures, no value is more than {error.largest:.1f} steps of 255 from {self._peer}'s. "
            "With those pixels, the results match the validated model's."
        )
        return Edit.checked("preprocessing", summary, evidence, [name])


def _failure(why: str) -> ModelkilnError:
    message = f"The preprocessing cannot be embedded, since {why.rstrip('.')}. The models are delivered without it."
    return ModelkilnError("validation_failed", message, _WITHOUT_IT)
