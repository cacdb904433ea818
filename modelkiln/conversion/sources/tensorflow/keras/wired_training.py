"""Decide what becomes of the layers that the author called with `training=True`."""

import re
from collections.abc import Iterator

from modelkiln.contract.edits import Edit, EditKind
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    Config,
    children_of,
    dictionaries_in,
    name_of,
)
from modelkiln.conversion.sources.tensorflow.keras.files import Writer

_BATCH_NORMS = {"BatchNormalization", "SyncBatchNormalization"}
_STOCHASTIC_DEPTH = "Addons>StochasticDepth"
_CHANGES_BETWEEN_RUNS = re.compile(r"GaussianNoise|Random\w+|(Addons>)?SpectralNormalization")
_WIRED = "wired in with training=True"


def predict_ignores_wiring(writer: Writer) -> bool:
    """Whether this Keras's predict() overrides `training=True`. A plain call of the model never has."""
    return (3,) <= writer.release < (3, 16)


def settle_training(model: Config, writer: Writer, inference_mode: bool | None) -> list[Edit]:
    """Edit the architecture. Without the option it computes what predict() does, less the dropout."""
    wired = list(_in_training(model, is_inherited=False))
    dropouts = [layer for layer in wired if _rates_of(layer) or layer["class_name"] == _STOCHASTIC_DEPTH]
    norms = [layer for layer in wired if layer["class_name"] in _BATCH_NORMS]
    if not wired:
        return []
    if inference_mode or (inference_mode is None and predict_ignores_wiring(writer)):
        return [_switch_off(model, [*dropouts, *norms], writer, is_asked=bool(inference_mode))]

    _refuse_frozen(norms, writer)
    norm_names = [name_of(layer) for layer in norms if layer["config"].get("trainable", True)]
    dropout_names = [name_of(layer) for layer in dropouts]
    if inference_mode is False:
        _refuse_stochastic_depth(dropouts)
        names = [*dropout_names, *norm_names]
        summary = f"Left {listed(names)} {_WIRED}, as `inference_mode` asks."
        return [Edit.asked("inference_mode", summary, "inference_mode", names)] if names else []

    for layer in dropouts:
        layer["config"].update(dict.fromkeys(_rates_of(layer), 0.0))
    # With dropout, false would settle one doubt and make the model random.
    confirmation = "" if dropouts else ", and false confirms this"
    kept = (
        f"Batch normalisation that was {_WIRED} uses each batch's own statistics, as in predict(): "
        f'{listed(norm_names)}. {{"inference_mode": true}} uses the moving statistics{confirmation}.'
    )
    off = (
        f"Dropout that was {_WIRED} is off, though predict() applies it: {listed(dropout_names)}. "
        '{"inference_mode": true} confirms this.'
    )
    changing_names = [name_of(layer) for layer in wired if _CHANGES_BETWEEN_RUNS.fullmatch(layer["class_name"])]
    changing = (
        f"These layers are {_WIRED}, so their results change from run to run, as in predict(): "
        f'{listed(changing_names)}. {{"inference_mode": true}} switches that off.'
    )
    edits = (
        _assumed("batch_norm", kept, norm_names),
        _assumed("dropout", off, dropout_names).on_both_sides(),
        _assumed("inference_mode", changing, changing_names),
    )
    return [edit for edit in edits if edit.places]


def with_batch_statistics(model: Config) -> set[str]:
    """The names of the batch normalisation layers that are called with `training=True`."""
    return {name_of(layer) for layer in _in_training(model, is_inherited=False) if layer["class_name"] in _BATCH_NORMS}


def is_wired_in(layer: Config, model: Config) -> bool:
    """Whether one of the model's layers is called with `training=True`."""
    return any(each is layer for each in _in_training(model, is_inherited=False))


def _in_training(layer: Config, *, is_inherited: bool) -> Iterator[Config]:
    """The layers that get `training=True` in some call, from that call or from the model or wrapper round them."""
    said = [entry["training"] for entry in _calls_of(layer) if entry["training"] is not None]
    is_always_off = bool(said) and len(said) == len(layer["inbound_nodes"]) and not any(said)
    is_on = any(said) or (is_inherited and not is_always_off)
    if is_on:
        yield layer
    for child in children_of(layer):
        yield from _in_training(child, is_inherited=is_on)


def _calls_of(layer: Config) -> list[Config]:
    return [entry for entry in dictionaries_in(layer.get("inbound_nodes")) if "training" in entry]


def _rates_of(layer: Config) -> list[str]:
    keys = ("rate",) if "Dropout" in layer["class_name"] else ("dropout", "recurrent_dropout")
    return [key for key in keys if layer["config"].get(key)]


def _switch_off(model: Config, known: list[Config], writer: Writer, *, is_asked: bool) -> Edit:
    wired = [layer for layer in _in_training(model, is_inherited=False) if _calls_of(layer)]
    for call in (call for layer in wired for call in _calls_of(layer)):
        call["training"] = False
    names = list(dict.fromkeys(name_of(layer) for layer in (*wired, *known)))
    summary = f"Put {listed(names)}, {_WIRED}, in inference mode"
    if is_asked:
        edit = Edit.asked("inference_mode", f"{summary}, as `inference_mode` asks.", "inference_mode", names)
    else:
        why = f"as predict() does in Keras {writer.version}, though a plain call of the model does not"
        advice = '{"inference_mode": true} confirms this, and false leaves them as saved.'
        edit = _assumed("inference_mode", f"{summary}, {why}. {advice}", names)
    return edit.on_both_sides()


def _assumed(kind: EditKind, summary: str, names: list[str]) -> Edit:
    return Edit.assumed(kind, summary, "The file does not say whether that is meant for serving too.", names)


def _refuse_frozen(norms: list[Config], writer: Writer) -> None:
    frozen = [name_of(layer) for layer in norms if not layer["config"].get("trainable", True)]
    if frozen and (writer.is_standalone or writer.release < (2, 3)):
        raise ModelkilnError(
            "needs_options",
            f"Frozen batch normalisation is {_WIRED}: {listed(frozen)}. Before TensorFlow 2 it used each batch's "
            "statistics, and since then it uses the moving ones.",
            "Set `inference_mode` to true to use the moving statistics. To use each batch's statistics, make the "
            "layers trainable and save the model again.",
            suggested_options=[{"inference_mode": True}],
        )


def _refuse_stochastic_depth(dropouts: list[Config]) -> None:
    if names := [name_of(layer) for layer in dropouts if layer["class_name"] == _STOCHASTIC_DEPTH]:
        message = f"StochasticDepth is {_WIRED} at {listed(names)}, and it can be converted only in inference mode."
        raise ModelkilnError("unsupported_op", message, "Leave `inference_mode` out, or set it to true.")
