"""The errors for a precision that lacks its samples, and for a reduced model that is too far off."""

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options, Precision
from modelkiln.contract.report import Reduction


def require_samples(options: Options, has_samples: bool) -> None:
    if options.precision == "int8" and options.quantization == "static" and not has_samples:
        message = "int8 is calibrated on real inputs, and the request has no `samples`."
        instead = "dynamic `quantization`, which needs none" if options.is_for_a_cpu else "fp16"
        hint = f"Send a hundred or more representative inputs as `samples`, or ask for {instead}."
        other = {"quantization": "dynamic"} if options.is_for_a_cpu else {"precision": "fp16"}
        raise ModelkilnError("invalid_options", message, hint, suggested_options=[other])


def reduction_failure(reduction: Reduction) -> ModelkilnError | None:
    if reduction.validation.verdict != "failed":
        return None
    hints: dict[Precision, str] = {
        "int8": "Ask for fp16, which is far more accurate.",
        "fp32": "The model needs float64, which TensorRT lacks, so leave `tensorrt` out.",
    }
    for_a_gpu = reduction.target == "tensorrt"
    hints = hints if for_a_gpu else {}
    return ModelkilnError(
        "validation_failed",
        f"{reduction.artifact} is too far from the original. {reduction.validation.reason}",
        f"model.onnx is right. {hints.get(reduction.precision, 'Leave `precision` out.')} "
        "If this error is acceptable, allow it with `validation.atol`.",
        suggested_options=[{"precision": "fp16"}] if reduction.precision == "int8" and for_a_gpu else [],
    )
