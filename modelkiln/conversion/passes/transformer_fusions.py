"""Replace a transformer's blocks with ONNX Runtime's own operators."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass, sole_producer

_LAST_AXIS_OF_SCORES = 3


class _UnwrapSoftmaxPass(NodeRewritePass):
    """Take away the Flatten and Reshape that a change of opset puts around attention's Softmax, and that hide it."""

    operators = ("Reshape",)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        softmax = sole_producer(node.inputs[0], "Softmax")
        flatten = sole_producer(softmax.inputs[0], "Flatten") if softmax else None
        shape = sole_producer(node.inputs[1], "Shape")
        if not (flatten and shape and (scores := flatten.inputs[0]) is not None and shape.inputs[0] is scores):
            return False
        rank = _LAST_AXIS_OF_SCORES + 1 if scores.shape is None else len(scores.shape)  # The check shows a wrong one.
        if flatten.attributes.get_int("axis", 1) not in (-1, rank - 1):
            return False
        editor.hand_over(node.outputs[0], editor.before(node, "Softmax", scores, axis=-1))
        return True


class FuseTransformerPass(ir.passes.FunctionalPass):
    """Apply the fusions of ONNX Runtime's transformer optimiser. No other runtime can run the result."""

    def __init__(self, *, with_attention: bool) -> None:
        self._with_attention = with_attention

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        # Importing it puts its own folder on the path, which other jobs are spared.
        from onnxruntime.transformers.optimizer import FusionOptions, optimize_model

        settings = FusionOptions("bert")
        settings.enable_attention = self._with_attention
        # By default it takes only each row's count of tokens, which is wrong unless all padding is on the right.
        settings.use_raw_attention_mask(True)
        settings.enable_embed_layer_norm = False  # It gains little, and refuses the negative ids that Gather takes.
        model = ir.passes.Sequential(_UnwrapSoftmaxPass(), RemoveUnusedNodesPass())(model.clone()).model
        draft, path = onnx_files.save_draft(model), onnx_files.new_path()
        fused = optimize_model(str(draft), "bert", optimization_options=settings, opt_level=0)
        fused.save_model_to_file(str(path), use_external_data_format=True)
        return ir.passes.PassResult(onnx_files.load(path), modified=True)
