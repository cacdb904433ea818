"""Find out whether the random numbers that a candidate still draws, as for dropout, can change its results."""

import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.results import Mismatch
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import label
from modelkiln.conversion.core.state_loop import StateLoop

UNIFORM = ("RandomUniform", "RandomUniformLike")
_GREATEST = 1 - 2**-24  # Of the range. At a keep rate of 1, `floor(1 + draw)` is 2 for this float32 alone.
_NEXT_GREATEST = 1 - 2**-23


def check_leftover_noise(result: ValidatedModel, tolerance: Tolerance, seconds: float) -> None:
    """Run the trials with every draw held at each end of its range, since a rare draw may be all that matters.

    A difference at the very greatest value alone is a warning, as one on an edge trial is.
    """
    if not (names := listed((label(node) for node in _draws(result.file.model)), limit=3)):
        return

    def mismatch_at(share: float) -> Mismatch | None:
        model = result.file.model.clone()
        for node in _draws(model):
            low, high = node.attributes.get_float("low", 0), node.attributes.get_float("high", 1)
            for bound in ("low", "high"):
                node.attributes.add(ir.AttrFloat32(bound, low + share * (high - low)))
        runner = StateLoop(OnnxRunner(onnx_files.save_draft(model), seconds).run, result.shapes)
        return check(None, runner, result.trials, tolerance).mismatch

    said = f"The candidate draws random numbers ({names}), and the original does not."
    if mismatch := mismatch_at(0) or mismatch_at(_NEXT_GREATEST):
        result.fail(f"{said} At one end of their range, {mismatch}")
    elif mismatch := mismatch_at(_GREATEST):
        result.warnings.append(
            f"{said} About one draw in 17 million changes the result. With all at that value, {mismatch}"
        )
    else:
        result.warnings.append(f"{said} Neither end of their range changes the result.")


def _draws(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type in UNIFORM]
