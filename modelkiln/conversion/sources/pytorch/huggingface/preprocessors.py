"""Find which kinds of input a transformers model takes, and load the folder's tokenizer or processor for each."""

import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import transformers

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.steps import PREPROCESSING_FILES
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.huggingface.folder import Folder
from modelkiln.conversion.sources.pytorch.huggingface.modality import Modality
from modelkiln.conversion.sources.pytorch.huggingface.pictures import Pictures
from modelkiln.conversion.sources.pytorch.huggingface.sound import RandomSpectra, Sound
from modelkiln.conversion.sources.pytorch.huggingface.text import Text

_VOCABULARIES = [
    name for name in PREPROCESSING_FILES if name.startswith(("tokenizer.", "vocab.")) or name.endswith(".model")
]
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_USUAL_PICTURE = 224


def arguments_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def modalities_of(model: Any, folder: Folder, context: Context, *, has_choices: bool) -> list[Modality]:
    arguments, modalities = arguments_of(model), list[Modality]()
    if "input_ids" in arguments:
        tokenizer = _load(lambda: transformers.AutoTokenizer, "tokenizer", _VOCABULARIES, folder, context)
        modalities.append(
            Text(model.config, arguments, tokenizer, has_choices=has_choices, generates=model.can_generate())
        )
    if "pixel_values" in arguments:
        processor = _load(lambda: transformers.AutoImageProcessor, "image processor", _PROCESSORS, folder, context)
        modalities.append(_pictures(model.config, arguments, processor, context))
    if "input_values" in arguments or "input_features" in arguments:
        extractor = _load(lambda: transformers.AutoFeatureExtractor, "feature extractor", _PROCESSORS, folder, context)
        own = [name for name in arguments if name != "attention_mask" or not modalities]
        strides = getattr(model.config, "conv_stride", None)
        modalities.append(Sound(extractor or _plain_extractor(model), own, math.prod(strides) if strides else None))
    if not modalities:
        name = type(model).__name__
        message = f"{name} takes neither text, pictures nor sound, but {listed(arguments, limit=4)}."
        raise ModelkilnError(
            "unsupported_op", message, "Export it with torch.export, and upload that.", operators={name: []}
        )
    return modalities


def _load(auto: Callable[[], Any], what: str, files: Collection[str], folder: Folder, context: Context) -> Any | None:
    """The folder's own. Without its files the library would make up a default one, so it is not asked then."""
    if not folder.has(*files):
        summary = f"The folder has no {what}, so the inputs follow from the configuration."
        context.findings.record(Edit.inferred("preprocessing", summary, f"It has none of {listed(files)}."))
        return None
    for name in ("tokenizer_config.json", "special_tokens_map.json", *_PROCESSORS):
        folder.read(name)
    try:
        return auto().from_pretrained(folder.path, local_files_only=True, trust_remote_code=bool(context.options.code))
    except MemoryError:
        raise
    except Exception as error:  # It raises whatever it trips over.
        summary = (
            f"The folder's {what} cannot be loaded, so the inputs follow from the configuration: {gist(error, 200)}"
        )
        context.findings.record(Edit.assumed("preprocessing", summary, "transformers refuses its files."))
        return None


def _pictures(config: Any, arguments: Collection[str], processor: Any, context: Context) -> Pictures:
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or _USUAL_PICTURE
    height, width = (size, size) if isinstance(size, int) else tuple(size)[-2:]

    def process(pictures: list[Any]) -> dict[str, Any]:
        try:
            given = processor(images=pictures, return_tensors="pt")
        except (ValueError, RuntimeError):  # It keeps each picture's shape, and so cannot stack unlike ones.
            given = processor(images=[each.resize(pictures[0].size) for each in pictures], return_tensors="pt")
        return {name: given[name].numpy() for name in arguments if name in given}

    channels = getattr(config, "num_channels", 3)
    try:
        return Pictures(process if processor and channels in (1, 3) else None, channels, (height, width))
    except (ValueError, RuntimeError, TypeError) as error:
        summary = f"The folder's image processor fails, so the inputs follow from the configuration: {gist(error, 200)}"
        context.findings.record(
            Edit.assumed("preprocessing", summary, "It refuses a picture with the model's channels.")
        )
        return Pictures(None, channels, (height, width))


def _plain_extractor(model: Any) -> Any:
    """One that suits the configuration. As in the library, a model with group norm takes no mask."""
    config = model.config
    if hasattr(config, "conv_stride"):
        takes_a_mask = getattr(config, "feat_extract_norm", None) != "group"
        return transformers.Wav2Vec2FeatureExtractor(return_attention_mask=takes_a_mask)  # type: ignore[no-untyped-call]
    if config.model_type == "whisper":
        return RandomSpectra("input_features", (config.num_mel_bins, 2 * config.max_source_positions))
    if config.model_type == "audio-spectrogram-transformer":
        return RandomSpectra("input_values", (config.max_length, config.num_mel_bins))
    message = f"{type(model).__name__} takes spectra, and the folder has no feature extractor to say how they are made."
    raise ModelkilnError("missing_files", message, "Add its preprocessor_config.json.")
