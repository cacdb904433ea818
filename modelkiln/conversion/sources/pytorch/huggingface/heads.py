"""Choose the transformers class for a folder: the one that its configuration names, or the one for `task`."""

import inspect
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from modelkiln.contract.errors import ModelkilnError, listed, nearest

FEATURES = "feature-extraction"
# By the names of transformers' pipelines and auto classes. Each has the auto classes to try, without `AutoModel`.
TASKS = {
    FEATURES: ("",),
    "image-feature-extraction": ("",),
    "fill-mask": ("ForMaskedLM",),
    "text-classification": ("ForSequenceClassification",),
    "zero-shot-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "multiple-choice": ("ForMultipleChoice",),
    "next-sentence-prediction": ("ForNextSentencePrediction",),
    "text-generation": ("ForCausalLM",),
    "image-classification": ("ForImageClassification",),
    "image-segmentation": ("ForSemanticSegmentation", "ForImageSegmentation", "ForUniversalSegmentation"),
    "object-detection": ("ForObjectDetection",),
    "depth-estimation": ("ForDepthEstimation",),
    "backbone": ("Backbone",),
    "zero-shot-image-classification": ("ForZeroShotImageClassification",),
    "zero-shot-object-detection": ("ForZeroShotObjectDetection",),
    "audio-classification": ("ForAudioClassification",),
    "audio-frame-classification": ("ForAudioFrameClassification",),
    "audio-xvector": ("ForAudioXVector",),
    "automatic-speech-recognition": ("ForCTC", "ForSpeechSeq2Seq"),
    "text2text-generation": ("ForSeq2SeqLM",),
}
_ALIASES = {
    **dict.fromkeys(("sentiment-analysis", "sequence-classification"), "text-classification"),
    **dict.fromkeys(("summarization", "translation"), "text2text-generation"),
    "ner": "token-classification",
    "semantic-segmentation": "image-segmentation",
}


def normal_task(typed: str) -> str:
    task = typed.replace("_", "-").replace(" ", "-")
    task = _ALIASES.get(task, task)
    if task not in TASKS:
        hint = f"The nearest is {nearest(task, TASKS)[0]}. The tasks are {', '.join(TASKS)}."
        raise ModelkilnError("invalid_options", f"There is no task called {typed!r}.", hint)
    return task


def auto_class(config: Any, task: str, may_run_code: bool) -> Any:
    """The auto class that gives this architecture the head for a task."""
    own = getattr(config, "auto_map", None) or {} if may_run_code else {}
    for auto in _auto_classes(task):
        if auto.__name__ in own or type(config) in auto._model_mapping:
            return auto
    offered = [name for name in TASKS if any(type(config) in auto._model_mapping for auto in _auto_classes(name))]
    message = f"transformers has no {task} head for {config.model_type}."
    raise ModelkilnError("invalid_options", message, f"Leave `task` out, or name one of {listed(offered, limit=20)}.")


def _auto_classes(task: str) -> list[Any]:
    return [getattr(modeling_auto, "AutoBackbone" if end == "Backbone" else f"AutoModel{end}") for end in TASKS[task]]


def named_class(config: Any, may_run_code: bool) -> Any | None:
    """The class that the configuration names, or the auto class that leads to it. None if it names none."""
    name = next(iter(config.architectures or ()), None)
    own = getattr(config, "auto_map", None) or {} if may_run_code else {}
    autos = [auto for auto, target in own.items() if str(target).rpartition(".")[2] == name]
    found = getattr(transformers, (autos or [name])[0] or "", None)
    if (
        name
        and not (autos and found)
        and not (inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel))
    ):
        message = f"The configuration names the class {name}, which transformers {transformers.__version__} lacks."
        hint = (
            'If it is a class of your own, add its file and send {"code": "model.py:NAME"}. If it is another name for '
            "a usual head, name that in `task`."
        )
        raise ModelkilnError("unsupported_op", message, hint, operators={name: []})
    return found


def refuse_generation(model: Any, task: str | None) -> Any:
    """The part of a model to convert: all of it, or for features the encoder of one that has a decoder too."""
    takes_a_decoders_ids = "decoder_input_ids" in inspect.signature(model.forward).parameters
    if not (takes_a_decoders_ids and (model.can_generate() or model.base_model is model)):
        return model
    if task and TASKS[task] == TASKS[FEATURES]:
        return model.get_encoder()
    raise generation_error(type(model).__name__)


def generation_error(name: str) -> ModelkilnError:
    return ModelkilnError(
        "unsupported_op",
        f"{name} is an encoder-decoder model for generation, which cannot be converted yet.",
        f"Set `task` to {FEATURES} to convert only its encoder.",
        operators={name: []},
        suggested_options=[{"task": FEATURES}],
    )
