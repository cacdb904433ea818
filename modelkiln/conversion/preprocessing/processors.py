"""The tokenizer, image processor or feature extractor that lies beside a model, whatever the model's format.

No uploaded code is run for them, so they may be loaded in the process that reaches the verdict.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.steps import PREPROCESSING_FILES
from modelkiln.contract.versions import has_extra
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.preprocessing.recipe import FILTERS, Recipe
from modelkiln.conversion.recognise.found import FoundModel

PIXELS = "pixel_values"
_VOCABULARIES = [
    name for name in PREPROCESSING_FILES if name.startswith(("tokenizer.", "vocab.")) or name.endswith(".model")
]
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_FILES = (*PREPROCESSING_FILES, "sentence_bert_config.json", "config_sentence_transformers.json")
_INSTEAD = "Send the preprocessed inputs as arrays in an .npz file."


@dataclass(frozen=True)
class ImageProcessor:
    """A folder's own way from a picture to named arrays, each with a first axis of 1."""

    name: str
    process: Callable[[Image.Image], Tensors]
    recipes: list[Recipe]  # What its settings may mean. Only running it shows whether one of them is right.


class Processors:
    """The processors of one upload. Each is loaded when it is first needed, and is None if there is none."""

    def __init__(self, found: FoundModel) -> None:
        own = found.main.folder
        named = {(file.folder, PurePosixPath(file.name).name): file for file in (*found.others, *found.files)}
        self._files = {
            name: named[folder, name]
            # An ONNX model often lies in onnx/, and an old sentence-transformers folder has its parts in subfolders.
            for folder in (own.parent, own / "0_Transformer", own)
            for name in _FILES
            if (folder, name) in named
        }

    def settings(self, name: str) -> dict[str, Any]:
        """The content of one of the folder's JSON files, or nothing if it has none of that name."""
        if not (file := self._files.get(name)):
            return {}
        try:
            return dict(json.loads(file.path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise file.damaged(gist(error)) from error

    @cached_property
    def tokenizer(self) -> Any | None:
        return self._load("tokenizer", "AutoTokenizer") if self._files.keys() & _VOCABULARIES else None

    @cached_property
    def feature_extractor(self) -> Any | None:
        return self._load("feature extractor", "AutoFeatureExtractor") if self._files.keys() & _PROCESSORS else None

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        if self._files.keys() & _PROCESSORS:
            return _of_transformers(self._load("image processor", "AutoImageProcessor"))
        config = self.settings("config.json")
        if "architecture" in config and "mean" in (settings := config.get("pretrained_cfg", config)):
            return _of_timm(_library("timm.data", "configuration"), settings)
        return None

    @cached_property
    def _folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="processors-"))
        for name, file in self._files.items():
            (folder / name).symlink_to(file.path.resolve())
        return folder

    def _load(self, what: str, auto: str) -> Any:
        transformers = _library("transformers", what)
        try:
            return getattr(transformers, auto).from_pretrained(
                self._folder, local_files_only=True, trust_remote_code=False
            )
        except MemoryError:
            raise
        except Exception as error:  # It raises whatever it trips over.
            message = f"The folder's {what} cannot be loaded to prepare the samples: {gist(error)}"
            raise ModelkilnError("invalid_options", message, _INSTEAD) from error


def _library(module: str, what: str) -> Any:
    if not has_extra("huggingface"):
        message = f"The samples need the folder's {what}, and this installation lacks the `huggingface` extra."
        hint = f"{_INSTEAD} Or install modelkiln[huggingface] on the machine that runs the jobs."
        raise ModelkilnError("invalid_options", message, hint, extra="huggingface")
    return import_module(module)


def _of_transformers(processor: Any) -> ImageProcessor:
    def process(picture: Image.Image) -> Tensors:
        return {
            name: np.asarray(array)
            for name, array in processor(images=[picture], return_tensors="pt").items()
            if hasattr(array, "numpy")
        }

    def setting(name: str, switch: str) -> Any:
        return getattr(processor, name, None) if getattr(processor, switch, False) else None

    size, crop = (dict(setting(*names) or {}) for names in (("size", "do_resize"), ("crop_size", "do_center_crop")))
    plain = Recipe(
        resize=_sides(size),
        crop=_sides(crop),
        channels="bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
        scale=setting("rescale_factor", "do_rescale") or 1,
        mean=tuple(np.ravel(setting("image_mean", "do_normalize") or 0)),
        std=tuple(np.ravel(setting("image_std", "do_normalize") or 1)),
    )
    recipes = [plain]
    if (side := size.get("shortest_edge")) and (kept := getattr(processor, "crop_pct", None)):  # ConvNeXt and its kin.
        recipes += [replace(plain, resize=(int(side / kept),), crop=(side, side)), replace(plain, resize=(side, side))]
    return ImageProcessor(type(processor).__name__, process, list(_variants(recipes)))


def _of_timm(data: Any, settings: dict[str, Any]) -> ImageProcessor:
    config = data.resolve_data_config(pretrained_cfg=settings)
    transform, (channels, *size) = data.create_transform(**config), config["input_size"]
    larger = tuple(int(side / config["crop_pct"]) for side in size)
    plain = Recipe(
        larger,
        tuple(size),
        channels="gray" if channels == 1 else "rgb",
        scale=1 / 255,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )

    def process(picture: Image.Image) -> Tensors:
        return {PIXELS: transform(picture.convert(plain.mode)).numpy()[None]}

    return ImageProcessor("timm's transform", process, list(_variants([replace(plain, resize=larger[:1]), plain])))


def _sides(size: dict[str, Any]) -> tuple[int, ...]:
    """A size as transformers writes it. A limit on the longer side is more than a recipe can say."""
    if size.get("height") and size.get("width"):
        return size["height"], size["width"]
    return (size["shortest_edge"],) if size.get("shortest_edge") and not size.get("longest_edge") else ()


def _variants(recipes: list[Recipe]) -> Iterator[Recipe]:
    for recipe in recipes:
        for interpolation in FILTERS:
            yield from (replace(recipe, interpolation=interpolation, rounds_to_even=each) for each in (False, True))
