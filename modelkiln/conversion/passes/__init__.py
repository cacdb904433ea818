"""The rewrites of an ONNX model that serve every format, each as an onnx-ir pass."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    IdentityEliminationPass,
    InlinePass,
    LiftConstantsToInitializersPass,
    RemoveInitializersFromInputsPass,
    RemoveUnusedNodesPass,
)

from modelkiln.conversion.passes.channels_first import ChannelsFirstIoPass
from modelkiln.conversion.passes.complex_numbers import ComplexToRealPass
from modelkiln.conversion.passes.constant_folding import CastLikeToCastPass, ConstantFoldingPass
from modelkiln.conversion.passes.cut import CutPass
from modelkiln.conversion.passes.fixed_inputs import FixInputsPass
from modelkiln.conversion.passes.float_weights import DequantiseByCastPass
from modelkiln.conversion.passes.free_batch import FreeBatchPass
from modelkiln.conversion.passes.global_pooling import MeanToGlobalPoolPass
from modelkiln.conversion.passes.image_cast import CastImagesFirstPass
from modelkiln.conversion.passes.inference_mode import InferenceModePass
from modelkiln.conversion.passes.int8 import QuantiseDynamicallyPass, QuantisePass
from modelkiln.conversion.passes.io_names import RenameIoPass
from modelkiln.conversion.passes.ir_version import LowerIrVersionPass
from modelkiln.conversion.passes.narrowing import NarrowPrecisionPass, RoundingTwinPass
from modelkiln.conversion.passes.opset import ChangeOpsetPass
from modelkiln.conversion.passes.outlier_channels import SmoothOutlierChannelsPass
from modelkiln.conversion.passes.pool_padding import FusePadIntoMaxPoolPass
from modelkiln.conversion.passes.probes import AddProbesPass
from modelkiln.conversion.passes.residual_sums import ResidualsAsSumsPass
from modelkiln.conversion.passes.rounding_noise import RoundingNoisePass
from modelkiln.conversion.passes.shape_inference import (
    CompleteRanksPass,
    DeclareOutputShapesPass,
    InferShapesPass,
    ResetShapesPass,
)
from modelkiln.conversion.passes.single_precision import SinglePrecisionPass
from modelkiln.conversion.passes.string_gather import GatherStringsSinglyPass
from modelkiln.conversion.passes.tied_weights import TieTransposedWeightsPass
from modelkiln.conversion.passes.transformer_fusions import FuseTransformerPass
from modelkiln.conversion.passes.trip_count import LoopTripCountPass
from modelkiln.conversion.passes.unsigned_weights import UnsignedWeightsPass
from modelkiln.conversion.passes.weight_sharing import ShareEqualWeightsPass
from modelkiln.conversion.passes.weight_transpose import FuseTransposeIntoWeightsPass

__all__ = [  # noqa: RUF022  They are in the order of use.
    # As a source reads and exports a model.
    "InlinePass",
    "ComplexToRealPass",
    "LiftConstantsPass",
    "RemoveInitializersFromInputsPass",
    "FixInputsPass",
    "InferenceModePass",
    "CutPass",
    "AddProbesPass",
    "UnsignedWeightsPass",
    "DequantiseByCastPass",
    "GatherStringsSinglyPass",
    "ChannelsFirstIoPass",
    "RenameIoPass",
    "ChangeOpsetPass",
    # On every export.
    "FreeBatchPass",
    "RemoveUnusedNodesPass",
    "LowerIrVersionPass",
    "ResetShapesPass",
    "InferShapesPass",
    # Optional, and left out if they spoil the model.
    "OPTIMISATIONS",
    "CastImagesFirstPass",
    # On the model that is delivered.
    "CompleteRanksPass",
    "DeclareOutputShapesPass",
    # To show that rounding causes a difference.
    "RoundingNoisePass",
    # For reduced precision.
    "SinglePrecisionPass",
    "NarrowPrecisionPass",
    "RoundingTwinPass",
    "SmoothOutlierChannelsPass",
    "ResidualsAsSumsPass",
    "QuantisePass",
    "QuantiseDynamicallyPass",
    "FuseTransformerPass",
]


class LiftConstantsPass(LiftConstantsToInitializersPass):
    """Turn every constant into an initializer, since only those can be kept outside the model's file."""

    def __init__(self) -> None:
        super().__init__(lift_all_constants=True, size_limit=0)


# In the order applied, by the name that the report gives one that was left out.
OPTIMISATIONS: dict[str, Callable[[], ir.passes.PassBase]] = {
    "the replacement of CastLike with Cast": CastLikeToCastPass,
    "constant folding": ConstantFoldingPass,
    # The passes after it need the shapes that folding has lost.
    "identity elimination": lambda: ir.passes.Sequential(IdentityEliminationPass(), InferShapesPass()),
    "the fusion of Pad into MaxPool": FusePadIntoMaxPoolPass,
    "the fusion of Transpose into weights": FuseTransposeIntoWeightsPass,
    "global pooling in place of a mean": MeanToGlobalPoolPass,
    "trip counts for loops": LoopTripCountPass,
    "the sharing of equal weights": ShareEqualWeightsPass,
    "the tying of weights to an embedding table": TieTransposedWeightsPass,
    "common subexpression elimination": CommonSubexpressionEliminationPass,
}
