"""Find the input that takes pictures, and how a picture becomes it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import PreprocessOptions
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.preprocessing.files import needs_preprocess
from modelkiln.conversion.preprocessing.pixel_check import PixelError, trial_pictures
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.preprocessing.processors import PIXELS, ImageProcessor
from modelkiln.conversion.preprocessing.recipe import Recipe

_KEYS = {"resize", "crop", "interpolation", "scale", "mean", "std", "channels"}
_SCALINGS = (
    'Give the scaling used in training in `preprocess`: {"scale": "1/255"} for 0…1; {"scale": 1} for 0…255; '
    '{"scale": "1/127.5", "mean": 1} for -1…1; or for ImageNet\'s statistics, '
    '{"scale": "1/255", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}.'
)


@dataclass(frozen=True)
class PictureInput:
    """A model's input of pictures. It has a recipe, a processor or both; the processor is then the one to follow."""

    spec: TensorSpec
    axes: str  # Its axes, such as "nchw". A lone picture lacks n, and a grey one may lack c.
    recipe: Recipe | None
    processor: ImageProcessor | None

    def __call__(self, picture: Image.Image) -> Array:
        """The values for one picture, with their channels last."""
        if self.processor:
            return _pixels_of(self.processor, picture)
        assert self.recipe
        values = self.recipe(picture)
        return values if self.spec.dtype.startswith("float") else np.rint(values)

    def laid_out(self, pictures: Array) -> Array:
        """Examples for the input, from a stack of pictures with their channels last."""
        if "c" not in self.axes:
            return pictures[..., 0]
        return pictures.transpose(0, 3, 1, 2) if self.axes.endswith("chw") else pictures


def picture_candidates(preparation: Preparation) -> list[TensorSpec]:
    if PIXELS in preparation.inputs:
        return [preparation.inputs[PIXELS]]
    numeric = [spec for spec in preparation.inputs.values() if spec.dtype not in ("string", "bool")]
    return next(filter(None, ([spec for spec in numeric if len(spec.shape or ()) == rank] for rank in (4, 3))), [])


def picture_input(preparation: Preparation) -> PictureInput:
    """Raises `needs_options` for whatever neither the folder nor the option `preprocess` says."""
    asked, candidates = preparation.asked, picture_candidates(preparation)
    if len(candidates) != 1 or len(candidates[0].shape or ()) not in (3, 4):
        takes = listed(f"{spec.name} {spec.shape}" for spec in preparation.inputs.values())
        message = f"Pictures need exactly one input of a picture's shape, and the model takes {takes}."
        raise ModelkilnError("invalid_options", message, "Send the samples as arrays in an .npz file.")
    (spec,), processor = candidates, preparation.processors.image_processor
    sizes = dict(zip(axes := _axes_of(spec, asked, is_for_a_processor=bool(processor)), spec.shape or (), strict=True))
    own = _recipe_of(processor) if processor else None
    given = asked.model_dump(exclude_none=True, include=_KEYS)
    if processor and not given:
        return PictureInput(spec, axes, own, processor)
    if not own and asked.scale is None and (spec.dtype != "uint8" or asked.mean or asked.std):
        raise needs_preprocess(f"Nothing in the upload says how pixels are scaled for {spec.name}.", _SCALINGS, "scale")
    recipe = replace(own or Recipe(channels="gray" if sizes.get("c", 1) == 1 else "rgb"), **_as_fields(given))
    fixed = tuple(size for size in (sizes["h"], sizes["w"]) if isinstance(size, int))
    if len(fixed) == 2 and not recipe.size:
        recipe = replace(recipe, crop=fixed) if recipe.resize else replace(recipe, resize=fixed)
    _require_that_it_fits(recipe, spec, sizes)
    return PictureInput(spec, axes, recipe, None)


def _as_fields(given: dict[str, Any]) -> dict[str, Any]:
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    fields |= {"crop": (2 * fields["crop"])[:2]} if "crop" in fields else {}
    return fields | ({"channels": "gray"} if fields.get("channels") == "grey" else {})


def _axes_of(spec: TensorSpec, asked: PreprocessOptions, *, is_for_a_processor: bool) -> str:
    shape = spec.shape or []
    if len(shape) == 3:
        alone = [axes for axes in ("hwc", "chw") if shape[axes.index("c")] == 3 and asked.layout in (None, f"n{axes}")]
        return alone[0] if alone else "nhw"
    possible = [axes for axes in ("nchw", "nhwc") if shape[axes.index("c")] in (1, 3)]
    if asked.layout or len(possible) == 1 or is_for_a_processor:
        return asked.layout or (*possible, "nchw")[0]
    if all(isinstance(shape[axis], int) for axis in (1, 3)) and not possible:
        message = f"{spec.name} has the shape {shape}, and a picture has one channel or three."
        raise ModelkilnError("invalid_options", message, "Send arrays for it in an .npz file.")
    message = f"The shape of {spec.name}, {shape}, does not show which axis has the channels."
    raise needs_preprocess(message, 'Add {"layout": "nchw"} or {"layout": "nhwc"} to `preprocess`.', "layout")


def _recipe_of(processor: ImageProcessor) -> Recipe | None:
    """The reading of a processor's settings that gives what it gives, if there is one."""
    for recipe in processor.recipes:
        fits = {len(recipe.mean), len(recipe.std)} <= {1, len(recipe.mode)}
        errors = (PixelError.between([recipe(x)], [_pixels_of(processor, x)], recipe) for x in trial_pictures(recipe))
        if fits and all(error.is_rounding for error in errors):
            return recipe
    return None


def _pixels_of(processor: ImageProcessor, picture: Image.Image) -> Array:
    try:
        is_grey = len(processor.recipes[0].mean) == 1 and any(processor.recipes[0].mean)
        (pixels,) = processor.process(picture.convert("L" if is_grey else "RGB"))[PIXELS]
        return np.transpose(pixels, (1, 2, 0))
    except MemoryError:
        raise
    except Exception as error:  # It raises whatever it trips over.
        message = f"{processor.name} does not turn a picture into one array of pixels: {gist(error)}"
        raise ModelkilnError(
            "invalid_options", message, "Send the preprocessed inputs as arrays in an .npz file."
        ) from error


def _require_that_it_fits(recipe: Recipe, spec: TensorSpec, sizes: dict[str, Any]) -> None:
    made = dict(zip("hw", recipe.size or (), strict=False)) | {"c": len(recipe.mode)}
    if any(isinstance(wanted := sizes.get(axis, 1), int) and wanted != size for axis, size in made.items()):
        message = f"{spec.name} has the shape {spec.shape}, which does not fit pictures that are {recipe}."
    elif not {len(recipe.mean), len(recipe.std)} <= {1, made["c"]}:
        message = f"`mean` and `std` need one number, or one for each of the {made['c']} channels."
    elif recipe.scale > 1:
        message = f'`scale` multiplies the pixels. To divide them by {recipe.scale:g}, write "1/{recipe.scale:g}".'
    else:
        return
    raise ModelkilnError("invalid_options", message, "Correct the option `preprocess`.")
