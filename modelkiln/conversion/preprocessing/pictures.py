"""Make samples from picture files."""

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.preprocessing.files import MOST_EXAMPLES, MOST_TENSOR_BYTES, share, spread, unreadable
from modelkiln.conversion.preprocessing.picture_input import picture_candidates, picture_input
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.recognise.found import File

_MOST_PIXELS = 2**26
_MOST_ELONGATION = 64  # Resizing by the shorter side makes a strip of a few pixels huge.
# A file is read by its content, so this keeps out the formats for which Pillow starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MASK = "pixel_mask"


def from_pictures(files: list[File], preparation: Preparation) -> Tensors:
    if not picture_candidates(preparation):
        return {}
    target = picture_input(preparation)
    most = min(MOST_EXAMPLES, max(MOST_TENSOR_BYTES // target(opened(files[0])).nbytes, 1))
    pictures, room = list[Array](), MOST_TENSOR_BYTES
    for file in files[:most] if preparation.is_a_stream else spread(files, most):
        pictures.append(target(opened(file)))
        if (room := room - pictures[-1].nbytes) <= 0:
            break
    how = (
        f"with {target.processor.name}"
        if target.processor
        else f"following `preprocess` and its shape: {target.recipe}"
    )
    summary = f"Made the samples for {target.spec.name} from {share(len(pictures), len(files), 'picture')}, {how}."
    sizes = np.array([picture.shape[:2] for picture in pictures])
    arrays = {}
    if _MASK in preparation.inputs:
        pictures = pictures[: max(MOST_TENSOR_BYTES // (pictures[0][0, 0].nbytes * int(sizes.max(0).prod())), 1)]
        arrays = preparation.taken_from({_MASK: _padded([np.ones(each.shape[:2], np.uint8) for each in pictures])})
        stack = _padded(pictures)
    else:
        stack = np.stack([_centre_of(picture, *sizes.min(0)) for picture in pictures])
        summary += " Their sizes differ, so each was cropped to the smallest." * bool(np.ptp(sizes, axis=0).any())
    preparation.say(summary, "The folder has that processor." if target.processor else "The option says so.")
    return arrays | {target.spec.name: target.laid_out(stack)}


def opened(file: File) -> Image.Image:
    """A picture in RGB, the right way up."""
    too_large = ModelkilnError(
        "limit_exceeded",
        f"The sample {file.name} has over {_MOST_PIXELS:,} pixels, or an aspect ratio above {_MOST_ELONGATION} to 1.",
        "Make it smaller, or send the samples without it.",
    )
    try:
        with Image.open(file.path, formats=_FORMATS) as picture:
            if picture.width * picture.height > _MOST_PIXELS or max(picture.size) > _MOST_ELONGATION * min(
                picture.size
            ):
                raise too_large
            if picture.mode.startswith(("I", "F")):  # Pillow would turn all but the darkest values white.
                raise unreadable(file, "it has more than eight bits a channel, and their scaling is not known")
            return ImageOps.exif_transpose(picture).convert("RGB")
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise unreadable(file, "it is no picture that Pillow knows") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise unreadable(file, gist(error)) from error


def _centre_of(picture: Array, height: int, width: int) -> Array:
    top, left = (picture.shape[0] - height) // 2, (picture.shape[1] - width) // 2
    return picture[top : top + height, left : left + width]


def _padded(arrays: list[Array]) -> Array:
    """A stack with zeros below and to the right, as the processors of detectors make it."""
    stack = np.zeros((len(arrays), *np.max([array.shape for array in arrays], 0)), arrays[0].dtype)
    for place, array in zip(stack, arrays, strict=True):
        place[: array.shape[0], : array.shape[1]] = array
    return stack
