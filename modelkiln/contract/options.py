"""The options of a conversion, with their parsing and validation."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    HttpUrl,
    JsonValue,
    StringConstraints,
    Tag,
    ValidationError,
    model_validator,
)

from modelkiln.contract.errors import ModelkilnError, nearest
from modelkiln.contract.option_limits import check_limits

MIN_OPSET = 11
DEFAULT_OPSET = 17
MAX_OPSET = 24
EMBEDDING_OPSET = 18  # The first whose Resize can antialias, as Pillow does.
Precision = Literal["fp32", "fp16", "bf16", "int8"]

_BETWEEN_COMMAS = re.compile(r"(?:[^,\[]++|\[[^\]]*+\]?)++")  # Commas in brackets do not count.
_NAME_WITH_SHAPE = re.compile(r"(?P<name>[^\[\]]+)\[(?P<shape>[^\[\]]*)\]")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _split_names(value: Any) -> Any:
    if isinstance(value, dict):
        return [value]
    if isinstance(value, str):
        return [name for name in _BETWEEN_COMMAS.findall(value) if name.strip()]
    return value


def _switch_or_name(value: Any) -> Any:
    """Forms and shells send `true` as text, which would otherwise name a file."""
    return {"true": True, "false": False}.get(_lower(value), value) if isinstance(value, str) else value


def _dimension(value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"-?\d+", value):
            value = int(value)
        elif value.lower() in ("none", "null", "?"):
            return None
    if value in (-1, None):
        return None
    is_size = type(value) is int and 0 < value < 2**31
    if not is_size and not (isinstance(value, str) and value.isidentifier()):
        raise ValueError('a dimension is a positive size, a symbol such as "batch", or -1')
    return value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_split_names)]
Renaming = dict[Name, Name] | Names  # By the old name, or all the new ones in order.
AskedDimension = Annotated[int | str | None, BeforeValidator(_dimension)]
LabelKey = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$", max_length=128)]
LabelValue = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=512), Field(coerce_numbers_to_str=True)]


class _KnownKeysOnly(BaseModel):
    """The base of every group of options. It refuses an unknown key, and takes null as a key left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in sorted(given.keys() - cls.model_fields.keys()):
            raise ValueError(
                f"there is no key {key[:64]!r}; the nearest is {nearest(key.lower(), cls.model_fields)[0]!r}"
            )
        return {key: value for key, value in given.items() if value is not None}


class InputOption(_KnownKeysOnly):
    """An input of the result: one of the model's own, or an inner tensor to cut the graph at."""

    name: Name
    shape: list[AskedDimension] | None = None
    dtype: Annotated[str, BeforeValidator(_lower)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_tf2onnx_spelling(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if match := _NAME_WITH_SHAPE.fullmatch(given.strip()):
            return {"name": match["name"], "shape": _split_names(match["shape"])}
        return {"name": given}


class ValidationOptions(_KnownKeysOnly):
    """The tolerance of the comparison with the original, and whether that comparison is required.

    Giving `atol` or `rtol` replaces the derived tolerance with `atol + rtol * |original|`.
    """

    atol: float | None = Field(None, ge=0)
    rtol: float | None = Field(None, ge=0)
    required: bool = Field(True, description="Fail the job if the model could not be checked.")
    strict: bool = Field(False, description="Fail the job on any warning about the check, and on any assumption.")


Sizes = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=8)]


class ShapeRange(_KnownKeysOnly):
    """The shapes of one input that an engine takes. It is tuned for `opt`."""

    min: Sizes
    opt: Sizes
    max: Sizes

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max need the same number of dimensions")
        if not all(low <= best <= high for low, best, high in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("each size needs min <= opt <= max")
        return self


Profile = dict[Name, ShapeRange]


class TensorRTOptions(_KnownKeysOnly):
    """The settings of a TensorRT build: the long form of the `tensorrt` option."""

    check: bool = Field(False, description="Only a trial build with TensorRT-RTX, which needs no GPU.")
    profiles: Annotated[list[Profile], BeforeValidator(_split_names), Field(max_length=8)] = []
    gpu: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._-]*$", max_length=64)] | None = None
    workspace_bytes: int | None = Field(None, gt=0, lt=2**50)
    tf32: bool = False
    version_compatible: bool = False
    hardware_compatibility: (
        Annotated[Literal["ampere_plus", "same_compute_capability"], BeforeValidator(_lower)] | None
    ) = None


def _tensorrt_form(value: Any) -> str:
    return "settings" if isinstance(value, dict | TensorRTOptions) else "switch"


TensorRTOption = Annotated[
    Annotated[bool | Literal["check"], BeforeValidator(_lower), Tag("switch")]
    | Annotated[TensorRTOptions, Tag("settings")],
    Discriminator(_tensorrt_form),
]

_ClassLabel = Annotated[
    str, StringConstraints(pattern=r"^[^\r\n\x00]*$", max_length=512), Field(coerce_numbers_to_str=True)
]
_ClassLabels = Annotated[list[_ClassLabel], Field(fail_fast=True)]
ClassLabels = Annotated[
    Annotated[_ClassLabels, Tag("list")] | Annotated[dict[Name, _ClassLabels], Field(fail_fast=True), Tag("outputs")],
    Discriminator(lambda value: "outputs" if isinstance(value, dict) else "list"),
]


class TritonOptions(_KnownKeysOnly):
    """The name, version and serving settings of the model in triton.zip."""

    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)] = "model"
    version: int = Field(1, ge=1, lt=2**63)
    labels: ClassLabels = Field([], description="The classes' names in order, or such a list for each output.")
    dynamic_batching: bool | None = Field(None, description="On by default if the examples are independent.")


def _as_a_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _quotient(value: Any) -> Any:
    """JSON has no fractions, and 1/255 is the usual scale."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([\d.]{1,20})\s*/\s*([1-9][\d.]{0,20})\s*", value)):
        return float(match[1]) / float(match[2])
    return value


PictureSize = Annotated[
    list[Annotated[int, Field(gt=0, le=8192)]], BeforeValidator(_as_a_list), Field(min_length=1, max_length=2)
]
_PER_CHANNEL = (BeforeValidator(_as_a_list), Field(min_length=1, max_length=3))


class PreprocessOptions(_KnownKeysOnly):
    """How sample files become a model's inputs. Pixels, 0 to 255, become `(pixels * scale - mean) / std`."""

    resize: PictureSize | None = Field(None, description="The shorter side, or a height and a width.")
    crop: PictureSize | None = Field(None, description="The side, or the height and the width, of the centre to keep.")
    interpolation: Annotated[Literal["bilinear", "bicubic"], BeforeValidator(_lower)] | None = None
    scale: Annotated[float, BeforeValidator(_quotient), Field(gt=0)] | None = Field(
        None, description='The factor for pixels, such as "1/255", or for a sound\'s values in -1…1.'
    )
    mean: Annotated[list[float], *_PER_CHANNEL] | None = None
    std: Annotated[list[Annotated[float, Field(gt=0)]], *_PER_CHANNEL] | None = None
    channels: Annotated[Literal["rgb", "bgr", "gray", "grey"], BeforeValidator(_lower)] | None = None
    layout: Annotated[Literal["nchw", "nhwc"], BeforeValidator(_lower)] | None = Field(
        None, description="Needed if the input's shape does not show which axis has the channels."
    )
    columns: Names = Field([], description="The columns of a CSV file that make the input, in order.")
    sampling_rate: int | None = Field(None, ge=1000, le=384_000, description="The rate to resample sounds to.")
    embed: bool = Field(False, description="The result takes uint8 pictures, and resizes and scales them itself.")


_PROBLEMS_SHOWN = 8
_BOOKKEEPING = {"labels", "webhook"}


class Options(_KnownKeysOnly):
    """The options of a conversion. Every key is optional, and most requests need none."""

    inputs: Annotated[list[InputOption], BeforeValidator(_split_names)] = []
    outputs: Names = []
    constants: dict[Name, JsonValue] = {}
    model: Name | None = None
    signature: Name | None = None
    tag: Names = []
    checkpoint: Name | None = None
    weights: Name | None = None
    task: Annotated[Name, BeforeValidator(_lower)] | None = Field(
        None, description="For a Hugging Face folder, the head, in transformers' words."
    )
    use_cache: bool = Field(
        True, description="For a language model: `false` leaves out its key-value cache, so each call stands alone."
    )
    code: Annotated[bool | Name, BeforeValidator(_switch_or_name)] = Field(
        False, description="Run uploaded code: `true`, a file such as `layers.py`, or a builder such as `model.py:Net`."
    )
    inference_mode: bool | None = Field(
        None, description="Whether dropout and batch statistics that are wired into the model are switched off."
    )
    moving_averages: bool = False
    rename_inputs: Renaming = []
    rename_outputs: Renaming = []
    inputs_as_nchw: Names = []
    outputs_as_nchw: Names = []
    opset: int | None = Field(None, ge=MIN_OPSET, le=MAX_OPSET)
    dynamic_batch: Annotated[Literal["auto"] | bool, BeforeValidator(_lower)] = "auto"
    optimize: bool = True
    precision: Annotated[Precision, BeforeValidator(_lower)] = "fp32"
    target: Annotated[Literal["tensorrt", "cpu"], BeforeValidator(_lower)] = Field(
        "tensorrt", description="What the result is for. `cpu` gives the form that ONNX Runtime runs fastest."
    )
    quantization: Annotated[Literal["static", "dynamic"], BeforeValidator(_lower)] = Field(
        "static", description="With int8: `dynamic` needs no samples, and is for a CPU."
    )
    preprocess: PreprocessOptions = PreprocessOptions()
    validation: ValidationOptions = ValidationOptions()
    tensorrt: TensorRTOption = False
    triton: TritonOptions = TritonOptions()
    labels: dict[LabelKey, LabelValue] = Field({}, max_length=64)
    webhook: HttpUrl | None = None

    @model_validator(mode="after")
    def _fit_one_target(self) -> Self:
        if self.quantization == "dynamic" and self.precision != "int8":
            raise ValueError('`quantization` is for int8, so it needs {"precision": "int8"}')
        if self.quantization == "dynamic" and self.target != "cpu" and "target" in self.model_fields_set:
            raise ValueError("dynamic quantisation is only for a CPU, so leave `target` out")
        if self.is_for_a_cpu and self.engine:
            raise ValueError(
                "TensorRT cannot build a model that is made for a CPU, so ask for each in a job of its own"
            )
        if self.is_for_a_cpu and self.precision in ("fp16", "bf16"):
            raise ValueError(f"ONNX Runtime gains nothing from {self.precision} on a CPU, so ask for int8 or fp32")
        return self

    @model_validator(mode="after")
    def _allow_embedding(self) -> Self:
        if self.preprocess.embed and self.engine:
            raise ValueError("TensorRT cannot resize as Pillow does, so an engine cannot have `preprocess.embed`")
        if self.preprocess.embed and (self.opset or EMBEDDING_OPSET) < EMBEDDING_OPSET:
            raise ValueError(f"`preprocess.embed` needs opset {EMBEDDING_OPSET} or later, so leave `opset` out")
        return self

    @property
    def is_for_a_cpu(self) -> bool:
        return self.target == "cpu" or self.quantization == "dynamic"

    @property
    def engine(self) -> TensorRTOptions | None:
        """The `tensorrt` option in its long form."""
        if isinstance(self.tensorrt, TensorRTOptions):
            return self.tensorrt
        return TensorRTOptions(check=self.tensorrt == "check") if self.tensorrt else None

    @classmethod
    def parse(cls, text: bytes | str) -> Self:
        """Read options as a user sent them, or raise the error to answer with."""
        content = (
            text.encode(errors="replace") if isinstance(text, str) else text
        )  # Only bytes may have a byte-order mark.
        try:
            check_limits(given := json.loads(content) if content.strip() else {})
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from error
        except (ValueError, RecursionError) as error:
            hint = 'Send one JSON object with double-quoted keys, such as {"opset": 17}.'
            raise ModelkilnError("invalid_options", f"The options are not valid JSON: {error}.", hint) from error

    def as_given(self) -> dict[str, Any]:
        """The keys that the caller set, in their normal spelling."""
        return self.model_dump(mode="json", exclude_unset=True)

    def of_the_model(self) -> dict[str, Any]:
        """The given options that can affect the ONNX model. The others must not change its bytes."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={*_BOOKKEEPING, "triton"})

    def of_the_artifacts(self) -> dict[str, Any]:
        """The given options that can affect any artifact."""
        return self.model_dump(mode="json", exclude_unset=True, exclude=_BOOKKEEPING)


def _short(key: object) -> str:
    return str(key)[:64]


def _explain(error: ValidationError) -> ModelkilnError:
    problems = [
        f"{'.'.join(map(_short, ('options', *entry['loc'])))}: {entry['msg'].removeprefix('Value error, ')}"
        for entry in error.errors(include_url=False, include_input=False)[:_PROBLEMS_SHOWN]
    ]
    problems = [re.sub(r"^options\.tensorrt\.(settings|switch[^:]*)", "options.tensorrt", text) for text in problems]
    problems = [re.sub(r"^(options\.triton\.labels)\.(list|outputs)", r"\1", text) for text in problems]
    hint = f"Correct the options, or leave them out. The keys are {', '.join(Options.model_fields)}."
    return ModelkilnError("invalid_options", f"{'; '.join(problems)}.", hint)
