"""Families of TensorFlow operators."""

import re

VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}
TABLES = {"HashTable", "HashTableV2"}
# Their first output is their first input.
PASS_THROUGH = {
    "Identity",
    "RefIdentity",
    "Snapshot",
    "StopGradient",
    "PreventGradient",
    "CheckNumerics",
    "EnsureShape",
}
# They hand a tensor into a branch or a loop.
GATES = {"Switch", "RefSwitch", "Enter", "RefEnter"}
SWITCHES = {"Switch", "RefSwitch"}
IFS = {"If", "StatelessIf"}
BRANCHES = {"Case", "StatelessCase", *IFS}
WHILES = {"While", "StatelessWhile"}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Their result does not depend on their input's values.
SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
# They only lay out or pick the values of their first input.
MOVES = {
    *("Concat", "ConcatV2", "ExpandDims", "Identity", "Pad", "Reshape", "ReverseSequence", "ReverseV2", "Split"),
    *("Squeeze", "StridedSlice", "Transpose", "Unpack"),
}
ADDS = {"Add", "AddV2"}
DIVISIONS = {"Div", "RealDiv"}
BATCH_NORMS = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
TRANSPOSED_CONVOLUTIONS = {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"}
LAYERS = {
    *("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "BiasAdd", "Einsum", "MatMul"),
    *("Conv2D", "Conv2DBackpropInput", "Conv3D", "Conv3DBackpropInputV2", "DepthwiseConv2dNative"),
    *("BlockLSTM", "CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", "GRUBlockCell", "LSTMBlockCell"),
    *BATCH_NORMS,
}
LOOKUPS = {"Gather", "GatherV2", "ResourceGather"}
RANDOM = {
    *("Multinomial", "ParameterizedTruncatedNormal", "RandomCrop", "RandomGamma", "RandomPoissonV2", "RandomShuffle"),
    *("RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"),
}
# They draw from a `tf.random.Generator`, whose state is a variable.
GENERATORS = {"RngReadAndSkip", "RngSkip", "StatefulUniform", "StatefulUniformInt", "StatefulStandardNormalV2"}
PLAIN_ASSIGNMENTS = {"Assign", "AssignVariableOp"}
DECREMENTS = {"AssignSub", "AssignSubVariableOp"}

_OPTIMISER_STEP = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]\w*")
_WRITE = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?"
    r"|(Resource)?(Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|StridedSliceAssign|CountUpTo)"
)


def is_optimiser_step(operator: str) -> bool:
    return bool(_OPTIMISER_STEP.fullmatch(operator))


def writes_variable(operator: str) -> bool:
    return bool(_WRITE.fullmatch(operator)) or is_optimiser_step(operator)
