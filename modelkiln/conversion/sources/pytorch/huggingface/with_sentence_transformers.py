"""Load a sentence-transformers folder, with its pooling, dense layers and normalisation."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.huggingface import with_transformers
from modelkiln.conversion.sources.pytorch.huggingface.folder import CONFIG, WEIGHTS_FILES, Folder
from modelkiln.conversion.sources.pytorch.huggingface.loaded import Loaded, library, loading, needs_code
from modelkiln.conversion.sources.pytorch.huggingface.preprocessors import arguments_of
from modelkiln.conversion.sources.pytorch.huggingface.text import Text

_SETTINGS = "config_sentence_transformers.json"
# By the kind of model that a folder names: its results, with the name that each has in the library.
_RESULTS = {
    "SentenceTransformer": ("sentence_embedding", "token_embeddings"),
    "SparseEncoder": ("sentence_embedding",),
    "CrossEncoder": ("scores",),
}
_WITHOUT_FILES = ("Normalize",)
_NO_LIMIT = 2**31  # A tokenizer without a limit states a far larger one.
_SETTINGS_SAY_SO = "The folder's settings say so."


def body_of(folder: Folder) -> Folder:
    """The folder of its first module, which is the transformer."""
    return folder.part(_modules(folder)[0][1])


def load(folder: Folder, context: Context) -> Loaded:
    may_run_code, findings, body = bool(context.options.code), context.findings, body_of(folder)
    kind = folder.read(_SETTINGS).get("model_type") or "SentenceTransformer"
    if kind not in _RESULTS:
        message = f"The folder holds a {kind}, a kind of sentence-transformers model that cannot be converted."
        raise ModelkilnError("unsupported_op", message, "Name a `task` to convert its transformer alone.")
    _examine_modules(folder, context)
    body.choose_weights(context, context.options.weights)
    findings.record(*with_transformers.examine(body, may_run_code))
    maker = getattr(library("sentence_transformers"), kind)
    with loading(body, "sentence-transformers"):
        settings = {"model_kwargs": dict(with_transformers.SETTINGS), "trust_remote_code": may_run_code}
        model = maker(str(folder.path), device="cpu", local_files_only=True, **settings).eval()
        inner = model.transformers_model
        # The library does not say which weights it has made up.
        _, missing, left_over = with_transformers.from_pretrained(type(inner), body, may_run_code)
    with_transformers.spoil(inner, missing)
    findings.record(*with_transformers.about_left_over(inner, left_over, is_asked=False), *_decisions(model, body))
    width, most_active = getattr(model, "truncate_dim", None), getattr(model, "max_active_dims", None)

    def call(model: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        features = model(dict(tensors))
        main, *others = _RESULTS[kind]
        result = features[main][:, :width] if width else features[main]
        result = _largest_of(result, most_active) if most_active else result
        return {main: result} | {name: features[name] for name in others if name in features}

    text = Text(inner.config, arguments_of(inner), model.tokenizer, longest=model.max_seq_length)
    labels = with_transformers.labels_of(inner.config) if kind == "CrossEncoder" else []
    return Loaded(EagerModel(model, call), [text], body, labels, missing)


def _largest_of(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Each row with only so many values left, as encode() leaves it."""
    places = rows.abs().topk(min(count, int(rows.shape[-1]))).indices
    return torch.zeros_like(rows).scatter(-1, places, rows.gather(-1, places))


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        return [(str(module["type"]), str(module["path"])) for module in folder.read("modules.json")]
    except (LookupError, TypeError) as error:
        raise folder.found.main.damaged() from error


def _examine_modules(folder: Folder, context: Context) -> None:
    """Refuse what the library would run as code, fetch, or replace with a default."""
    modules = _modules(folder)
    names = [kind.rpartition(".")[2] for kind, _ in modules]
    parts = [folder.part(path) for _, path in modules]
    if lacking := [
        f"{path}/{CONFIG}".lstrip("/")
        for (_, path), name, part in zip(modules, names, parts, strict=True)
        if name not in _WITHOUT_FILES and path and not part.files
    ]:
        message = f"{folder.found.main.name} lists modules whose files the upload lacks: {listed(lacking)}."
        hint = "Upload the folder as a zip, which keeps its subfolders; with curl, give each file its `;filename=`."
        raise ModelkilnError("missing_files", message, hint)
    activations = [
        str(part.read(CONFIG).get("activation_function", "torch."))
        for name, part in zip(names[1:], parts[1:], strict=True)
        if part.path != folder.path and name != "SpladePooling"  # Its activation is one of two fixed words.
    ]
    foreign = [kind for kind, _ in modules if not kind.startswith("sentence_transformers.")]
    foreign += [name for name in activations if not name.startswith("torch.")]
    if foreign and not context.options.code:
        raise needs_code(f"which its modules name: {listed(foreign)}")
    if not parts[0].has(CONFIG):
        message = f"The model begins with {names[0]}, and only one that begins with a transformer can be converted."
        raise ModelkilnError(
            "unsupported_op", message, "Export it with torch.export, and upload that.", operators={names[0]: []}
        )
    for name, part in zip(names, parts, strict=True):
        if name == "Dense":
            part.choose_weights(context)
        elif part.path != parts[0].path and part.path != folder.path:
            names_by_rank = WEIGHTS_FILES[::-1]  # The library reads one file for each module, so the best comes last.
            read = {
                file.folder: file for name in names_by_rank for own, file in part.files.items() if own.endswith(name)
            }
            part.mark_as_read(*read.values())


def _decisions(model: Any, body: Folder) -> Iterator[Edit]:
    names = [type(module).__name__ for module in model]
    yield Edit.inferred("head", f"Converted the modules {listed(names)}.", "modules.json lists them.", names)
    steps = [f"cut each text at {model.max_seq_length} tokens"] * (0 < (model.max_seq_length or 0) < _NO_LIMIT)
    steps += ["convert it to lower case"] * bool(body.read("sentence_bert_config.json").get("do_lower_case"))
    steps += [f"put {prompt!r} before it"] if (prompt := model.prompts.get(model.default_prompt_name)) else []
    steps += ["pad on the left"] * (getattr(model.tokenizer, "padding_side", None) == "left")
    if steps:
        yield Edit.inferred("preprocessing", f"To match the library, {' and '.join(steps)}.", _SETTINGS_SAY_SO)
    if prompts := [f"{text!r} for {name}" for name, text in model.prompts.items() if text and text != prompt]:
        summary = f"The folder has prompts, which you put before a text yourself: {listed(prompts)}."
        yield Edit.inferred("preprocessing", summary, _SETTINGS_SAY_SO)
    yield from _doubts(model)
    if type(activation := getattr(model, "activation_fn", None)).__name__ not in ("NoneType", "Identity"):
        summary = f"The library's predict() applies {type(activation).__name__} to the scores, and the result does not."
        yield Edit.inferred("preprocessing", summary, "The activation is not one of the model's modules.")


def _doubts(model: Any) -> Iterator[Edit]:
    """Warnings of what the library can do with the folder, and the result with its tokenizer does not."""
    if "message" in getattr(model[0], "modality_config", ()):
        summary = (
            "The library puts each text into the tokenizer's chat template, and the result takes the ids of that. "
            "Make its inputs with the library's preprocess(), and not with the tokenizer alone."
        )
        yield Edit.assumed("preprocessing", summary, _SETTINGS_SAY_SO)
    if "pixel_values" in arguments_of(model.transformers_model):
        summary = (
            "The model also takes pictures, and the result embeds only text. Name a `task` to convert both towers."
        )
        yield Edit.assumed("head", summary, "The library embeds one kind of input in each call.")
    for router in (module for module in model if len(getattr(module, "sub_modules", ())) > 1):
        summary = (
            f"The model has the routes {listed(router.sub_modules)}, and the result takes only the one that encode() "
            "takes. For another, make it the `default_route` in router_config.json and convert the folder again."
        )
        yield Edit.assumed("head", summary, "No input says which route a text is for.")
    if any(getattr(module, "include_prompt", True) is False for module in model):
        summary = (
            "The library leaves a prompt's tokens out of the pooling, and the result pools every token of its mask. "
            "With a prompt, pool token_embeddings yourself."
        )
        yield Edit.assumed("preprocessing", summary, "No input says how long the prompt is.")
