"""Make an array of examples for each of a model's inputs, from whatever files the caller has sent."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options, PreprocessOptions
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.input_shapes import asked_inputs
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.sample_files import misfit, read_arrays
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.preprocessing.files import Medium, SampleFiles
from modelkiln.conversion.preprocessing.pictures import from_pictures
from modelkiln.conversion.preprocessing.preparation import Preparation, spelt_out
from modelkiln.conversion.preprocessing.processors import Processors
from modelkiln.conversion.preprocessing.sounds import from_sounds
from modelkiln.conversion.preprocessing.tables import from_tables
from modelkiln.conversion.preprocessing.text import from_lines
from modelkiln.conversion.recognise.found import File, FoundModel

# A folder of pictures often has a table of labels too, and a table may have notes beside it. So the later ones are
# read only if an input is still without samples.
_MAKERS: dict[Medium, Callable[[list[File], Preparation], Tensors]] = {
    "pictures": from_pictures,
    "sounds": from_sounds,
    "tables": from_tables,
    "text": from_lines,
}
_FOR_PICTURES = {"resize", "crop", "interpolation", "scale", "mean", "std", "channels", "layout"}
_KEYS: dict[Medium, set[str]] = {"pictures": _FOR_PICTURES, "sounds": {"scale", "sampling_rate"}, "tables": {"columns"}}


def preparation_for(original: Original, found: FoundModel, options: Options, findings: Findings) -> Preparation:
    """The preparation of all of the original's inputs, at the sizes that the option `inputs` fixes."""
    signature, inputs = original.signature, {}
    asked = asked_inputs(signature.inputs, options)
    for spec in signature.inputs:
        if (entry := asked.get(spec.name)) and entry.shape and len(spec.shape or entry.shape) == len(entry.shape):
            pairs = zip(entry.shape, spec.shape or entry.shape, strict=True)
            spec = spec.model_copy(update={"shape": [wanted or own for wanted, own in pairs]})
        inputs[original.input_facts.own_names.get(spec.name, spec.name)] = spec
    is_a_decoder = signature.history_mask is not None
    is_a_stream = bool(signature.state) and not is_a_decoder
    return Preparation(inputs, options.preprocess, Processors(found), findings, is_a_stream, is_a_decoder)


def refuse_idle_keys(asked: PreprocessOptions, files: SampleFiles | None) -> None:
    """Refuse keys of `preprocess` that would do nothing, since the caller may believe that the result applies them."""
    if idle := _idle_keys(asked, files.by_medium if files else ()):
        message = f"The request has no samples that {spelt_out(idle)} could apply to."
        hint = 'Send such files as `samples`. To have the result prepare pictures itself, add {"embed": true}.'
        raise ModelkilnError("invalid_options", message, hint)


def _idle_keys(asked: PreprocessOptions, media: Iterable[Medium]) -> list[str]:
    used = {key for medium in media for key in _KEYS.get(medium, ())} | (_FOR_PICTURES if asked.embed else set())
    return list(asked.model_dump(exclude_defaults=True, exclude={"embed", *used}))


def sample_arrays(files: SampleFiles, preparation: Preparation) -> Tensors:
    """The examples, by the names of the result's inputs."""
    specs, given = list(preparation.inputs.values()), read_arrays(files.array_paths)
    if len(given) == len(specs) == 1 and files.by_medium.keys() == {"arrays"}:
        given = {specs[0].name.removesuffix(":0"): next(iter(given.values()))}
    arrays = {spec.name: given[name] for spec in specs if (name := spec.name.removesuffix(":0")) in given}
    unused = [*files.others, *(files.by_medium.get("arrays", ()) if not arrays else ())]
    read: list[Medium] = []
    for medium, make in _MAKERS.items():
        lacking = {own: spec for own, spec in preparation.inputs.items() if spec.name not in arrays}
        own = files.by_medium.get(medium, [])
        made = make(own, replace(preparation, inputs=lacking)) if own and lacking else {}
        arrays, unused = arrays | made, unused + own * (not made)
        read += [medium] * bool(made)
    if missing := [spec for spec in specs if spec.name not in arrays]:
        held = [*given, *(medium for medium in files.by_medium if medium != "arrays")]
        names = listed(spec.name for spec in missing)
        takes = f" It takes {listed(f'{spec.dtype} {spec.shape}' for spec in missing)}." * (held != list(given))
        raise misfit(f"The samples have no array for {names}; they hold {listed(held) or 'nothing'}.{takes}")
    if unused:
        preparation.say(f"Took no samples from {listed(file.name for file in unused)}.", "No input needs them.")
        preparation.leave_unused(_idle_keys(preparation.asked, read), "no input takes its samples from such files")
    return arrays
