"""Load a folder that transformers' `save_pretrained` wrote."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.huggingface import heads
from modelkiln.conversion.sources.pytorch.huggingface.folder import CONFIG, Folder
from modelkiln.conversion.sources.pytorch.huggingface.loaded import Loaded, loading, needs_code, tensors_of
from modelkiln.conversion.sources.pytorch.huggingface.preprocessors import modalities_of

# The plain attention and experts are the model as its code defines it, and need no kernel that ONNX lacks.
SETTINGS = {"attn_implementation": "eager", "dtype": torch.float32}
_UNNAMED_LABEL = re.compile(r"LABEL_\d+")
_NARROW_TYPES = ("float16", "bfloat16")


def load(folder: Folder, context: Context) -> Loaded:
    options, findings = context.options, context.findings
    task, may_run_code = options.task and heads.normal_task(options.task), bool(options.code)
    findings.record(*examine(folder, may_run_code))
    with loading(folder, "transformers"):
        config = transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=may_run_code)
        named = None if task else heads.named_class(config, may_run_code)
        maker = named or heads.auto_class(config, task or heads.FEATURES, may_run_code)
        whole, missing, left_over = from_pretrained(maker, folder, may_run_code)
    model, name = heads.refuse_generation(whole, task), type(whole).__name__
    findings.record(*_about_the_head(whole, model, task, is_named=bool(named)))
    findings.record(*about_left_over(whole, left_over, is_asked=bool(task)))
    parameters = inspect.signature(model.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in parameters else {}

    def call(model: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        results = model(**tensors, **fixed)
        return tensors_of(results) if isinstance(results, Mapping) else results

    _return_names(whole.config)
    modalities = modalities_of(model, folder, context, has_choices="MultipleChoice" in name)
    optional = ["pooler_output"] if whole.base_model is whole else []
    generates = model is whole and whole.can_generate()
    return Loaded(EagerModel(model, call), modalities, folder, labels_of(whole.config), missing, optional, generates)


def examine(folder: Folder, may_run_code: bool) -> Iterator[Edit]:
    """Refuse a configuration that needs code or kernels, before the library acts on it."""
    config = folder.read(CONFIG)
    if method := config.get("quantization_config"):
        method = method.get("quant_method", "an unknown method") if isinstance(method, dict) else method
        message = f"The model is quantised with {method}, whose layers cannot be converted to ONNX."
        raise ModelkilnError("unsupported_op", message, "Upload the unquantised model, and set `precision`.")
    targets = [str(target) for target in (config.get("auto_map") or {}).values()]
    own = [target for target in targets if folder.has(f"{target.rpartition('.')[0]}.py")]
    folder.mark_as_read(*(folder.files[f"{target.rpartition('.')[0]}.py"] for target in own))
    is_known = config.get("model_type") in transformers.CONFIG_MAPPING
    if targets and not may_run_code:
        if own or not is_known:
            raise needs_code(f"which its configuration names: {listed(targets)}")
        summary = (
            f"The configuration names code that the upload lacks ({listed(targets)}), so transformers' own "
            f"{config['model_type']} took its place. To run that code, add its files and set `code`."
        )
        yield Edit.assumed("code", summary, "transformers has an architecture of that name.", targets)
    elif lacking := [target for target in targets if target not in own]:
        message = f"The configuration names code that the upload lacks: {listed(lacking)}."
        hint = "Put those files in the folder. In `auto_map`, leave out any repository before `--`; nothing is fetched."
        raise ModelkilnError("missing_files", message, hint)
    elif not (is_known or targets or may_run_code):
        message = f"transformers {transformers.__version__} has no architecture called {config.get('model_type')}."
        hint = "Install a newer transformers where jobs run, or upload the folder with its own modelling files."
        raise ModelkilnError("unsupported_op", message, hint)
    if (stored := config.get("dtype") or config.get("torch_dtype")) in _NARROW_TYPES:
        summary = f"The weights are stored as {stored}. The model computes in float32; set `precision` to reduce that."
        yield Edit.inferred("compatibility", summary, "Each such weight is exact in float32.").on_both_sides()


def from_pretrained(maker: Any, folder: Folder, may_run_code: bool) -> tuple[Any, list[str], list[str]]:
    """The model, the weights that the files lack, and those that the model has no place for."""
    code = {"trust_remote_code": may_run_code} if maker.__name__.startswith("Auto") else {}
    model, info = maker.from_pretrained(
        folder.path, output_loading_info=True, ignore_mismatched_sizes=True, local_files_only=True, **SETTINGS, **code
    )
    if misfits := [
        f"{name} is {list(saved)} and not {list(own)}" for name, saved, own in sorted(info["mismatched_keys"])
    ]:
        message = f"The weights do not fit the configuration: {listed(misfits, limit=4)}."
        raise ModelkilnError("corrupt_model", message, "Upload the config.json that was saved with these weights.")
    # A batch norm counts its training steps, and the frozen kind that detectors use has no place for that count.
    left_over = [name for name in sorted(info["unexpected_keys"]) if not name.endswith(".num_batches_tracked")]
    _refuse_a_wrappers_prefix(info["missing_keys"], left_over)
    return model.eval(), spoil(model, sorted(info["missing_keys"])), left_over


def _refuse_a_wrappers_prefix(missing: Collection[str], left_over: Sequence[str]) -> None:
    for prefix, wrapper in (("_orig_mod.", "torch.compile"), ("module.", "DataParallel")):
        if missing and left_over and all(name.startswith(prefix) for name in left_over):
            message = f"The weights' names begin with {prefix!r}, since they were saved from inside {wrapper}."
            hint = f"Call save_pretrained() on `model.{prefix[:-1]}`, or take that prefix off each name."
            raise ModelkilnError("corrupt_model", message, hint)


def spoil(model: torch.nn.Module, missing: Sequence[str]) -> list[str]:
    """Put NaN in the place of the random numbers that the library has filled in. Returns the names of those weights."""
    own = model.state_dict()
    reals = [name for name in missing if name in own and own[name].is_floating_point()]
    for name in reals:
        own[name].fill_(math.nan)
    return reals


def about_left_over(model: Any, left_over: Sequence[str], *, is_asked: bool) -> Iterator[Edit]:
    """Weights of another head are expected once a task is named. Those of the body show a wrong configuration."""
    body = tuple(
        f"{prefix}{name}."
        for name, _ in model.base_model.named_children()
        for prefix in ("", f"{model.base_model_prefix}.")
    )
    inside = [name for name in left_over if name.startswith(body)]
    said = f"{type(model).__name__} has no place for the weights {listed(inside or left_over, limit=6)}."
    if inside:
        summary = f"{said} Check that config.json is the one that was saved with them."
        yield Edit.assumed("unused_weights", summary, "transformers leaves them out.", left_over)
    elif left_over and is_asked:
        yield Edit.asked("unused_weights", said, "task", left_over)
    elif left_over:
        summary = f"{said} They may belong to another head; `task` chooses the head."
        yield Edit.assumed("unused_weights", summary, "transformers leaves them out.", left_over)


def _about_the_head(whole: Any, part: Any, task: str | None, *, is_named: bool) -> Iterator[Edit]:
    name = type(whole).__name__
    if task:
        yield Edit.asked(
            "head", f"Converted {'the encoder of ' * (part is not whole)}{name}, for {task}.", "task", [name]
        )
    elif is_named:
        yield Edit.inferred(
            "head", f"Converted {name}. `task` chooses another head.", "The configuration names it.", [name]
        )
    else:
        summary = f"The configuration names no head, so {name} was converted without one. `task` chooses a head."
        yield Edit.inferred("head", summary, "Weights of a head would be left over, and get a warning.", [name])


def _return_names(config: Any) -> None:
    """A model that was saved for tracing returns a tuple, and its outputs would have no names."""
    config.return_dict = True
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            _return_names(inner)


def labels_of(config: Any) -> list[str]:
    names = getattr(config, "id2label", None) or {}
    is_whole = set(names) == set(range(len(names)))
    labels = [str(names[number]) for number in range(len(names))] if is_whole else []
    return [] if all(map(_UNNAMED_LABEL.fullmatch, labels)) else labels
