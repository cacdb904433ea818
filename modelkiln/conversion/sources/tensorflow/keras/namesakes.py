"""Refuse the author's own classes that have the names of Keras's layers, which Keras would load in their place.

A .keras file records each object's module. An .h5 file does not, so there the evidence is a layer's settings and the
names of its weights. A subclass that keeps all of those cannot be told from Keras's layer.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import h5py

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    MODELS,
    Config,
    is_from_keras,
    layers_in,
    name_of,
)
from modelkiln.conversion.sources.tensorflow.keras.built_in_layers import (
    BUILT_IN_LAYERS,
    LATER_SETTINGS,
    SAVED_BESIDES_ARGUMENTS,
)
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, Writer, weight_names
from modelkiln.conversion.sources.tensorflow.keras.safety import RUN_ITS_CODE, layer_class

_ANY_LAYERS_WEIGHTS = ("param_", "seed", "statevar")  # Unnamed ones, and the states of random generators.
_ANY_LAYERS_SETTINGS = {"batch_input_shape", "dtype", "name", "trainable"}

Evidence = tuple[Config, str]  # A layer, and why it is not Keras's.


def find_namesakes(files: KerasFiles, keras: Any) -> list[Evidence]:
    with h5py.File(files.weights) as file:
        names = weight_names(file) if files.writer.release >= (2,) else {}
    return by_settings(files.architecture, files.writer, keras) or _weights_evidence(files.architecture, names)


def by_settings(model: Config, writer: Writer, keras: Any) -> list[Evidence]:
    return [(layer, why) for layer in layers_in(model) if (why := _config_evidence(layer, writer, keras))]


def refuse_unknown_settings(model: Config, keras: Any, complaint: str) -> None:
    """Refuse the layers with settings that Keras's class does not take, if Keras's complaint on loading names them."""
    evidence = []
    for layer in layers_in(model):
        if "module" not in layer and (found := layer_class(layer["class_name"], keras)):
            constructors = [vars(base)["__init__"] for base in found.__mro__[:-1] if "__init__" in vars(base)]
            known = SAVED_BESIDES_ARGUMENTS.union(*(inspect.signature(each).parameters for each in constructors))
            if unknown := [key for key in layer["config"] if key not in known and key in complaint]:
                evidence.append((layer, f"has {listed(unknown)}, which Keras's layer does not take"))
    refuse_namesakes(evidence)


def refuse_lacking_settings(loaded: Any, files: KerasFiles, keras: Any) -> None:
    """Refuse the layers for which Keras saves more settings than the file has, if this very release wrote it."""
    if files.writer.version != keras.__version__:
        return
    saved = [
        layer
        for layer in layers_in(files.architecture)
        if layer["class_name"] not in (*MODELS, *(files.own_objects or ()))
    ]
    uses, evidence = Counter(map(name_of, saved)), []
    made = {(type(layer).__name__, layer.name): layer for layer in loaded._flatten_layers()}
    for layer in (layer for layer in saved if "module" not in layer and uses[name_of(layer)] == 1):
        twin = made.get((layer["class_name"], name_of(layer)))
        if missing := sorted(twin.get_config().keys() - layer["config"].keys() - _ANY_LAYERS_SETTINGS) if twin else []:
            evidence.append((layer, f"lacks {listed(missing)}, which Keras always saves"))
    refuse_namesakes(evidence)


def refuse_namesakes(evidence: Iterable[Evidence]) -> None:
    places, reasons = defaultdict(list), {}
    for layer, why in evidence:
        places[layer["class_name"]].append(name_of(layer))
        reasons[layer["class_name"]] = why
    if places:
        names = "; ".join(f"{kind} (at {listed(at, limit=3)}) {reasons[kind]}" for kind, at in places.items())
        message = (
            f"These custom layers have the names of Keras's own layers, and their code is not in the file: {names}."
        )
        raise ModelkilnError("unsupported_op", message, RUN_ITS_CODE, operators=dict(places))


def _config_evidence(layer: Config, writer: Writer, keras: Any) -> str | None:
    kind, config = layer["class_name"], layer["config"]
    if "module" in layer:
        is_a_namesake = not is_from_keras(layer) and (kind in BUILT_IN_LAYERS or layer_class(kind, keras))
        return f"is from the module {layer['module'] or '__main__'}" if is_a_namesake else None
    if kind == "Model" and writer.release >= (2, 5):
        return "is a subclass, since Keras saves its own models as Functional"
    if (built_in := BUILT_IN_LAYERS.get(kind)) is None:
        return None
    if built_in.since and (writer.is_standalone or writer.release < built_in.since):
        return f"did not exist in Keras {writer.version}" if layer_class(kind, keras) else None
    later = [table[kind] for since, table in LATER_SETTINGS.items() if kind in table and writer.release >= since]
    settings = [key for each in (built_in, *(later if writer.is_stated else ())) for key in each.settings]
    missing = [key for key in settings if config.keys().isdisjoint(key.split("|"))]
    if missing and writer.release >= (2,):
        return f"lacks {listed(key.replace('|', ' or ') for key in missing)}, which Keras always saves"
    return None


def _weights_evidence(model: Config, names: Mapping[str, Sequence[str]]) -> list[Evidence]:
    evidence = list(_with_foreign_weights(model, names))
    with_weights = sum(map(bool, names.values()))
    # Where every layer's weights have other names, a tool has renamed them.
    return [] if len(evidence) == with_weights > 1 else evidence


def _with_foreign_weights(model: Config, names: Mapping[str, Sequence[str]]) -> Iterator[Evidence]:
    """The file lists the weights of each of the outermost layers, together with those of all that it holds."""
    for outer in model["config"].get("layers", ()):
        held = [layer for layer in layers_in(outer) if layer["class_name"] not in MODELS]
        if any(layer["class_name"] not in BUILT_IN_LAYERS for layer in held):
            continue
        words = [*_ANY_LAYERS_WEIGHTS, *(word for each in held for word in BUILT_IN_LAYERS[each["class_name"]].weights)]
        for name in names.get(name_of(outer), ()):
            *scopes, last = name.split("/")
            if not any(word in last.lower() for word in words):
                owner = next((layer for layer in held[::-1] if name_of(layer) in scopes), (held or [outer])[-1])
                yield owner, f"has a weight called {last}, which Keras's layer lacks"
                break
