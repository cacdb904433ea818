"""Load a timm folder, whose configuration names an architecture and no class."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.huggingface import heads
from modelkiln.conversion.sources.pytorch.huggingface.folder import CONFIG, WEIGHTS_FILES, Folder
from modelkiln.conversion.sources.pytorch.huggingface.loaded import Loaded, library, loading
from modelkiln.conversion.sources.pytorch.huggingface.pictures import Pictures

_CLASSIFICATION = "image-classification"
_TASKS = (_CLASSIFICATION, heads.FEATURES, "image-feature-extraction")


def load(folder: Folder, context: Context) -> Loaded:
    timm, config = library("timm"), folder.read(CONFIG)
    name, task = str(config["architecture"]), context.options.task and heads.normal_task(context.options.task)
    if task and task not in _TASKS:
        raise ModelkilnError(
            "invalid_options", f"A timm model has no {task} head.", f"Name one of {', '.join(_TASKS)}."
        )
    if not timm.is_model(name):
        message = f"timm {timm.__version__} has no architecture called {name}."
        raise ModelkilnError("unsupported_op", message, "Install a newer timm where jobs run.")
    with loading(folder, "timm"):
        model = timm.create_model(f"local-dir:{folder.path}", pretrained=True).eval()
        settings = timm.data.resolve_model_data_config(model)
        transform = timm.data.create_transform(**settings)
        _refuse_adapted_weights(timm, model, folder, config)
    context.findings.record(*_about_the_pooling(model, config))
    classifies = bool(model.num_classes) and task in (None, _CLASSIFICATION)
    summary = f"Converted timm's {name}, {'with' if classifies else 'without'} a classifier."
    context.findings.record(Edit.inferred("head", summary, "The configuration names it.", [name]))
    summary = (
        f"timm resizes images to {list(settings['input_size'])}, scales them to 0…1, subtracts "
        f"{list(settings['mean'])} and divides by {list(settings['std'])}. Do the same before you call the model, or "
        "set `preprocess.embed`."
    )
    if not context.options.preprocess.embed:
        context.findings.record(Edit.inferred("preprocessing", summary, "The configuration says so."))

    def call(model: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        if classifies:
            return {"logits": model(tensors["pixel_values"])}
        features = model.forward_features(tensors["pixel_values"])
        return {"last_hidden_state": features, "pooler_output": model.forward_head(features, pre_logits=True)}

    def process(pictures: list[Any]) -> dict[str, Any]:
        return {"pixel_values": torch.stack([transform(picture) for picture in pictures]).numpy()}

    channels, height, width = settings["input_size"]
    pictures = Pictures(process if channels in (1, 3) else None, channels, (height, width))
    return Loaded(EagerModel(model, call), [pictures], folder, _labels(timm, model))


def _refuse_adapted_weights(timm: Any, model: Any, folder: Folder, config: Mapping[str, Any]) -> None:
    """timm refuses weights that are missing, but fits others to the model: it resamples them, or draws a new head."""
    path = next(path for name in WEIGHTS_FILES if (path := folder.path / name).exists())
    saved, own = timm.models.load_state_dict(str(path)), model.state_dict()
    misfits = [
        f"{name} is {list(saved[name].shape)} and not {list(tensor.shape)}"
        for name, tensor in own.items()
        if name in saved and saved[name].numel() != tensor.numel() and not model.pretrained_cfg.get("label_offset")
    ]
    if model.num_classes and (classes := config.get("num_classes", model.num_classes)) != model.num_classes:
        misfits.append(f"they are for {classes} classes and not {model.num_classes}")
    if misfits:
        message = f"The weights do not fit the configuration, and timm would change them: {listed(misfits, limit=4)}."
        hint = 'Put the arguments that built the model into config.json, as in "model_args": {"img_size": 384}.'
        raise ModelkilnError("corrupt_model", message, hint)


def _about_the_pooling(model: Any, config: Mapping[str, Any]) -> Iterator[Edit]:
    """Older releases of timm recorded the pooling only where its loader does not look."""
    pools = (part.global_pool for part in (model, getattr(model, "head", None)) if hasattr(part, "global_pool"))  # type: ignore[union-attr]
    built = [kind for pool in pools if isinstance(kind := getattr(pool, "pool_type", pool), str)]
    if built and (stated := config.get("global_pool")) and stated not in built:
        summary = (
            f"config.json has {stated!r} as `global_pool`, but timm loads the model with {built[0]!r}, and so does the "
            "result. If it was trained with the first, add `global_pool` to `model_args` in that file."
        )
        yield Edit.assumed("head", summary, "timm builds a model only from `model_args`.")


def _labels(timm: Any, model: Any) -> list[str]:
    """Its own labels; or ImageNet's, where the name of its weights says that they were last trained on that."""
    settings = model.pretrained_cfg
    if names := settings.get("label_names"):
        return [str(name) for name in names] if isinstance(names, list | tuple) else []
    is_imagenet = str(settings.get("tag")).endswith("in1k") and model.num_classes == 1000
    return list(timm.data.ImageNetInfo("imagenet-1k").label_descriptions()) if is_imagenet else []
