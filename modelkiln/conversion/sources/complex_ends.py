"""Refuse a model that takes or gives complex numbers."""

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.signature import Signature


def refuse_complex_ends(signature: Signature) -> None:
    if ends := [spec for spec in (*signature.inputs, *signature.outputs) if spec.dtype.startswith("complex")]:
        raise ModelkilnError(
            "unsupported_op",
            f"{listed(f'{spec.name} is {spec.dtype}' for spec in ends)}, and neither ONNX Runtime nor TensorRT takes "
            "or gives complex tensors. Only complex tensors inside a model can be converted.",
            "Pass the real and the imaginary part as two real tensors, and save the model again.",
            tensors=[spec.name for spec in ends],
        )
