"""Choose the one model to convert, and gather its files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TypeVar

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.names import unknown_name
from modelkiln.conversion.recognise.checkpoints import choose_checkpoint, find_checkpoints, require_whole
from modelkiln.conversion.recognise.folders import FOLDER_KINDS, TORCH_WEIGHTS, outermost, whole_folders
from modelkiln.conversion.recognise.found import Checkpoint, File, FoundModel, Kind, natural_order
from modelkiln.conversion.recognise.refusals import no_checkpoint, no_model, refuse_pointers

# An export says what its owner wants served, so it wins over what training left beside it.
_PREFERENCE = (
    (Kind.SAVED_MODEL,),
    (Kind.KERAS_ZIP, Kind.KERAS_H5),
    (Kind.FROZEN_GRAPH,),
    (Kind.META_GRAPH,),
    (Kind.BARE_GRAPH,),
    (Kind.KERAS_JSON,),
    (Kind.ONNX,),
    (Kind.TORCH_EXPORT, Kind.TORCHSCRIPT),
    (Kind.TFLITE,),
    (Kind.PADDLE,),
    (Kind.TFJS_GRAPH, Kind.TFJS_LAYERS, Kind.TFJS_OLD_GRAPH),
)
_CHECKPOINT_GRAPHS = (Kind.META_GRAPH, Kind.BARE_GRAPH)

_Named = TypeVar("_Named", bound=File | Checkpoint)


def choose_model(files: list[File], options: Options, findings: Findings) -> FoundModel:
    models = [file for kinds in _PREFERENCE for file in files if file.kind in kinds]
    folders = whole_folders(files)
    if options.code and not options.model and (pickled := _for_torch_code(files, [*models, *folders], options)):
        return FoundModel("pytorch", pickled, others=[file for file in files if file != pickled])
    if not models and not folders:
        raise no_model(files)
    contenders = [_named(options.model, [*models, *folders])] if options.model else _best(models, folders, options)
    models += folders

    found = _gather(contenders, files, options, findings)
    passed_over = [file.name for file in models if file not in contenders and file.kind is not Kind.BARE_GRAPH]
    if passed_over and not (options.model or options.checkpoint):
        summary = f"Converted {found.main.name}, {found.main.kind.value}, and not {listed(passed_over)}."
        evidence = "Of these kinds of file, it is the likeliest to be what the author exported for serving."
        places = [found.main.name, *passed_over]
        findings.record(Edit.assumed("model_choice", f"{summary} Set `model` to choose another.", evidence, places))
    refuse_pointers(found.files)
    return replace(found, others=[file for file in files if file not in found.files])


def _best(models: list[File], folders: list[File], options: Options) -> list[File]:
    """The files of the preferred kind. A folder wins over several exports, which are mostly variants of itself."""
    eligible = [file for file in models if options.checkpoint and file.kind in _CHECKPOINT_GRAPHS] or models
    best = next((kinds for kinds in _PREFERENCE if eligible and eligible[0].kind in kinds), ())
    exports = [file for file in eligible if file.kind in best]
    are_variants = len(exports) > 1 and exports[0].kind not in (Kind.SAVED_MODEL, *_CHECKPOINT_GRAPHS)
    return outermost(folders) if folders and (not exports or are_variants or options.task or options.code) else exports


def _for_torch_code(files: list[File], models: list[File], options: Options) -> File | None:
    """The pickled module, or the weights for a module that uploaded code builds, unless it is another model's code."""
    weights = [file for file in files if file.kind in TORCH_WEIGHTS]
    rivals = (Kind.KERAS_ZIP, Kind.KERAS_H5, Kind.KERAS_JSON, *(() if ":" in str(options.code) else FOLDER_KINDS))
    if not weights or any(file.kind in rivals for file in models):
        return None
    if options.weights or len(weights) == 1:
        return named_file(options.weights, weights, "single weights file") if options.weights else weights[0]
    raise several_weights("the model", weights)


def _named(asked: str, models: list[File]) -> File:
    path = asked.replace("\\", "/").strip("/")
    matches = [file for file in models if path in (file.name, str(file.folder))]
    matches = matches or [file for file in models if file.name.endswith(f"/{path}")]
    if len(matches) != 1:
        raise unknown_name(asked, [file.name for file in models], "single model file")
    return matches[0]


def named_file(asked: str, files: Sequence[_Named], what: str) -> _Named:
    """The file or checkpoint that an option names, by its whole path or by the end of it."""
    path = asked.replace("\\", "/").strip("/")

    def names(each: File | Checkpoint) -> list[str]:
        return [each.name, *(part.name for part in (each.parts.values() if isinstance(each, Checkpoint) else ()))]

    matches = [each for each in files if path in names(each)]
    matches = matches or [each for each in files if any(name.endswith(f"/{path}") for name in names(each))]
    if len(matches) != 1:
        raise unknown_name(asked, [each.name for each in files], what)
    return matches[0]


def _gather(contenders: list[File], files: list[File], options: Options, findings: Findings) -> FoundModel:
    if contenders[0].kind in _CHECKPOINT_GRAPHS:
        return _with_checkpoint(contenders, files, options, findings)
    main = _one_of(contenders, findings)
    match main.kind:
        case Kind.SAVED_MODEL:
            return FoundModel("tf_saved_model", main, _variables_of(main, files))
        case Kind.FROZEN_GRAPH | Kind.TFJS_GRAPH:
            return FoundModel("tf_graph", main)
        case Kind.TFJS_OLD_GRAPH:
            return FoundModel("tf_graph", main, weights=_manifest_for(main, files, options, findings))
        case Kind.KERAS_JSON:
            return FoundModel("keras", main, weights=_weights_for(main, files, options, findings))
        case Kind.ONNX:
            return FoundModel("onnx", main)
        case Kind.TFLITE:
            return FoundModel("tflite", main)
        case Kind.TORCH_EXPORT | Kind.TORCHSCRIPT | Kind.HUB_CONFIG | Kind.HUB_MODULES:
            return FoundModel("pytorch", main)
        case Kind.PADDLE:
            return FoundModel("paddle", main, weights=_paddle_weights_for(main, files, options, findings))
        case _:
            return FoundModel("keras", main)


def _one_of(contenders: list[File], findings: Findings) -> File:
    if len(contenders) == 1:
        return contenders[0]
    names = sorted((file.name for file in contenders), key=natural_order)
    are_versions = len({re.sub(r"(^|/)[0-9]+/", "/", name) for name in names}) == 1
    if contenders[0].kind is Kind.SAVED_MODEL and are_versions:
        summary = f"Took {names[-1]}, the highest of {len(names)} versions. `model` chooses another."
        evidence = "The paths differ only in a version folder, and TensorFlow Serving takes the highest."
        findings.record(Edit.inferred("model_choice", summary, evidence, names[-1:]))
        return next(file for file in contenders if file.name == names[-1])
    raise ModelkilnError(
        "needs_options",
        f"The upload holds several models: {listed(names)}.",
        "Upload one, or name it with the `model` option.",
        suggested_options=[{"model": name} for name in names],
    )


def _with_checkpoint(graphs: list[File], files: list[File], options: Options, findings: Findings) -> FoundModel:
    checkpoints = find_checkpoints(files)
    if not checkpoints:
        if len(graphs) == 1 and graphs[0].kind is Kind.BARE_GRAPH:  # Its only variables may be its state.
            return FoundModel("tf_graph", graphs[0])
        raise no_checkpoint(graphs[0])
    checkpoint = choose_checkpoint(checkpoints, files, options.checkpoint or options.weights, findings)
    own = [graph for graph in graphs if graph.name.lower() == f"{checkpoint.prefix}.meta".lower()]
    # A run may write its graph only with the first of its checkpoints.
    same_run = len({re.sub(r"[0-9]+", "", graph.name) for graph in graphs}) == 1
    latest = [max(graphs, key=lambda graph: natural_order(graph.name))] if same_run else graphs
    return FoundModel("tf_checkpoint", _one_of(own or latest, findings), checkpoint)


def _variables_of(saved_model: File, files: list[File]) -> Checkpoint | None:
    """A SavedModel's variables: where they belong, or else anywhere, since a browser's picker flattens folders."""
    checkpoints = [
        entry for entry in find_checkpoints(files) if PurePosixPath(entry.prefix).name.lower() == "variables"
    ]
    places = (saved_model.folder / "variables", saved_model.folder)
    near = [entry for place in places for entry in checkpoints if PurePosixPath(entry.prefix).parent == place]
    if not near and sum(file.kind is Kind.SAVED_MODEL for file in files) == 1:
        near = checkpoints
    return require_whole(near[0]) if near else None


def _weights_for(architecture: File, files: list[File], options: Options, findings: Findings) -> File:
    weights = [file for file in files if file.kind is Kind.KERAS_WEIGHTS]
    if not weights:
        refuse_pointers(files)
        for file in files:
            if file.kind is Kind.DAMAGED:
                raise file.damaged()
        message = f"{architecture.name} is a Keras architecture without its weights."
        raise ModelkilnError("missing_files", message, "Add the .h5 file that save_weights() wrote.")
    return _belonging_to(architecture, weights, options, findings)


def _paddle_weights_for(program: File, files: list[File], options: Options, findings: Findings) -> File | None:
    """The program's weights, if the upload has any. Only the program can say whether it needs them."""
    weights = [file for file in files if file.kind is Kind.PADDLE_WEIGHTS]
    if not weights:
        refuse_pointers(files)
    return _belonging_to(program, weights, options, findings) if weights or options.weights else None


def _manifest_for(graph: File, files: list[File], options: Options, findings: Findings) -> File:
    if manifests := [file for file in files if file.kind is Kind.TFJS_MANIFEST]:
        return _belonging_to(graph, manifests, options, findings)
    message = f"{graph.name} is a graph whose constants have no values, as TensorFlow.js wrote them before 1.0."
    raise ModelkilnError("missing_files", message, "Add its weights_manifest.json, and the shards that it names.")


def _belonging_to(architecture: File, weights: list[File], options: Options, findings: Findings) -> File:
    """An architecture's weights. Names do not tell the last weights from the best, so a choice is the caller's."""
    if options.weights:
        chosen = named_file(options.weights, weights, "single weights file")
        findings.record(Edit.asked("weights_choice", f"Took the weights from {chosen.name}.", "weights", [chosen.name]))
        return chosen
    stem = str(PurePosixPath(architecture.name).with_suffix(""))
    beside = [file for file in weights if file.folder == architecture.folder]
    # `model` has chosen among several models, each of which comes with its own weights.
    namesakes = [file for file in weights if options.model and file.name.startswith(f"{stem}.")]
    for choice in (weights, beside, namesakes):
        if len(choice) == 1:
            return choice[0]
    raise several_weights(architecture.name, weights)


def several_weights(model: str, weights: list[File]) -> ModelkilnError:
    names = [file.name for file in weights]
    return ModelkilnError(
        "needs_options",
        f"Several weights files could belong to {model}: {listed(names)}.",
        "Name one with the `weights` option.",
        suggested_options=[{"weights": name} for name in names],
    )
