"""Load a Hugging Face folder with the library that wrote it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import huggingface_hub
import numpy as np
import transformers

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import asked_inputs, cannot_become
from modelkiln.conversion.core.original import InputFacts
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import FoundModel, Kind
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.eager.source import eager_source
from modelkiln.conversion.sources.pytorch.huggingface import with_sentence_transformers, with_timm, with_transformers
from modelkiln.conversion.sources.pytorch.huggingface.decoder import with_cache, without_cache
from modelkiln.conversion.sources.pytorch.huggingface.first_runs import FirstRuns
from modelkiln.conversion.sources.pytorch.huggingface.folder import CONFIG, Folder, lay_out
from modelkiln.conversion.sources.pytorch.huggingface.free_axes import find_inputs, first_feed
from modelkiln.conversion.sources.pytorch.huggingface.loaded import Loaded
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_NO_OBJECT = "no object"  # DETR and its kin have one more score than labels.


def load(found: FoundModel, context: Context) -> Source:
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # A configuration may name a backbone or a kernel on the Hub.
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if isinstance(context.options.code, str):  # It may register classes with the libraries.
        UploadedCode(found, context).named_module()
    loaded = _load(lay_out(found, context), context)
    companions, model, findings = loaded.folder.companions(), loaded.model, context.findings
    runs = FirstRuns(model.module, model.call)
    try:
        runs.run(first_feed(loaded.modalities))
    except RunError as error:
        name = type(model.module).__name__
        message = f"{name} does not run on {listed(first_feed(loaded.modalities))} as the folder gives them. {error}"
        hint = (
            "Check that the tokenizer or processor belongs to this model. If the model needs other inputs, export it "
            "with torch.export."
        )
        raise ModelkilnError("unsupported_op", message, hint, operators={name: []}) from error
    inputs = find_inputs(runs, loaded.modalities)
    _refuse_other_sizes(inputs.signature, context)
    results = runs.run(inputs.examples[0])
    left_out = _outputs_without_weights(loaded, results, context)
    source = eager_source(model, inputs.signature, inputs.examples, results, context, left_out, runs.results)
    source.original.input_facts = InputFacts(prepared=inputs.trials)
    if loaded.generates:
        source = _as_a_decoder(source, loaded, inputs.examples, context)
    findings.record(*(doubt for modality in loaded.modalities for doubt in modality.doubts()))
    findings.record(*_about_single_rows(model.module, inputs.signature))
    findings.class_labels = _labels(loaded, results, source.original.signature.output_names)
    return replace(source, companions=companions)


def _as_a_decoder(plain: Source, loaded: Loaded, examples: Sequence[Tensors], context: Context) -> Source:
    if not context.options.use_cache:
        context.findings.record(without_cache("The option `use_cache` asks for it."))
    elif [modality.name for modality in loaded.modalities] != ["text"]:
        context.findings.record(without_cache("The model takes more than text."))
    else:
        return with_cache(plain, loaded.model.module, examples, context)
    return plain


def _load(folder: Folder, context: Context) -> Loaded:
    findings, options = context.findings, context.options
    if folder.found.main.kind is Kind.HUB_MODULES:
        if not options.task:
            findings.library = "sentence-transformers"
            return with_sentence_transformers.load(folder, context)
        folder = with_sentence_transformers.body_of(folder)
    elif folder.has("sentence_bert_config.json", "1_Pooling/config.json") and not options.task:
        summary = (
            "The folder looks like sentence-transformers', but lacks modules.json, so the result has no pooling. "
            "Add that file, or name a `task`."
        )
        findings.record(Edit.assumed("head", summary, "Only that file says which modules follow the transformer."))
    folder.choose_weights(context, options.weights)
    config = folder.read(CONFIG)
    is_timm = "architecture" in config and "model_type" not in config
    findings.library = "timm" if is_timm else "transformers"
    return (with_timm if is_timm else with_transformers).load(folder, context)  # type: ignore[no-any-return]


def _about_single_rows(module: object, signature: Signature) -> Iterator[Edit]:
    """The library refuses a batch where it cannot find the end of a padded row. A freed batch has that fault."""
    ids = next((spec.shape for spec in signature.inputs if spec.name == "input_ids"), None)
    if ids and ids[0] == 1:
        summary = (
            f"The library runs {type(module).__name__} on only one row at a time, as it does a decoder's classifier "
            "whose config.json lacks `pad_token_id`. A row that is padded on the right may get the scores of its "
            "padding. Do not pad so, or set `pad_token_id` and convert it again."
        )
        yield Edit.assumed("preprocessing", summary, "It refuses a batch of two.")


def _refuse_other_sizes(signature: Signature, context: Context) -> None:
    own = {spec.name: spec.shape or [] for spec in signature.inputs}
    for name, entry in asked_inputs(signature.inputs, context.options).items():
        pairs = zip(own[name][1:], (entry.shape or [])[1:], strict=False)
        if any(isinstance(size, int) and wanted not in (size, None) for size, wanted in pairs):
            raise cannot_become(name, own[name], entry.shape or [], "the model runs at no other size")


def _outputs_without_weights(loaded: Loaded, results: Tensors, context: Context) -> list[str]:
    """The outputs to leave out, since they need weights that the files lack. Raises if the model is its head."""
    if not loaded.missing:
        return []
    spoilt = [name for name, array in results.items() if array.dtype.kind == "f" and np.isnan(array).any()]
    lacks = f"The files lack the weights {listed(loaded.missing, limit=6)}"
    if set(spoilt).difference(loaded.optional_outputs):
        raise ModelkilnError(
            "missing_files",
            f"{lacks}, which {listed(spoilt)} needs. The library would put random numbers in their place.",
            "Upload the folder of the trained model, or set `task` to a head that these weights include.",
            weights=list(loaded.missing[:100]),
        )
    summary = f"{lacks}, so {listed(spoilt)} is left out." if spoilt else f"{lacks}, which no output needs."
    evidence = "With those weights set to NaN, no other output contains NaN."
    context.findings.record(Edit.checked("missing_weights", summary, evidence, loaded.missing))
    return spoilt


def _labels(loaded: Loaded, results: Tensors, outputs: Collection[str]) -> dict[str, list[str]]:
    """The labels of the scores, where their last axis has the classes. Triton takes one on each line."""
    labels = [" ".join(label.split()) for label in loaded.labels]
    name = "logits" if "logits" in results else "scores"
    if not labels or name not in outputs or not 1 < results[name].ndim <= 3:
        return {}
    labels += [_NO_OBJECT] * ("pred_boxes" in results and results[name].shape[-1] == len(labels) + 1)
    return {name: labels} if results[name].shape[-1] == len(labels) else {}
