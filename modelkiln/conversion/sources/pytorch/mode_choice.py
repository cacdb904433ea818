"""Decide what of a model's training behaviour is switched off, and say so."""

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.analysis.observers import fake_quantisers
from modelkiln.conversion.sources.pytorch.analysis.training import Switches, lowered_dropouts, training_calls
from modelkiln.conversion.sources.pytorch.program import Program

_SETTLE_IT = "Set `inference_mode` to true to confirm this, or to false to keep the model as it was saved."


def choose_switches(program: Program, context: Context) -> Switches:
    """`program` has had its `training` flags resolved, so what it still calls in training mode is wired in."""
    asked, flow = context.options.inference_mode, program.dataflow()
    calls, dropouts = training_calls(flow), lowered_dropouts(flow)
    # A script keeps its author's code, so batch statistics that ignore the module's mode are meant.
    switches = Switches(asked is not False, asked or (asked is None and not program.is_scripted))
    switched = sorted({each.call.operator for each in calls if each.is_switched_by(switches)})
    switched += sorted({dropout.function for dropout in dropouts if switches.noise})
    kept = sorted({each.call.operator for each in calls if not each.is_switched_by(switches)})
    if program.has_training_flags or calls or dropouts:
        context.findings.record(*_edits(program, asked, switched, kept))
    if switches.noise and any(each.is_observing for each in fake_quantisers(flow)):
        context.findings.record(_stopped_observers(asked).on_both_sides())
    return switches


def _stopped_observers(asked: bool | None) -> Edit:
    summary = "Stopped the observers of its fake quantisers, so that their ranges stay as they were saved."
    if asked:
        return Edit.asked("inference_mode", summary, "inference_mode")
    summary += " In PyTorch they go on adjusting them at each call. Set `inference_mode` to true to confirm this."
    return Edit.assumed("inference_mode", summary, "eval() leaves them running, and an ONNX model keeps no state.")


def _edits(program: Program, asked: bool | None, switched: list[str], kept: list[str]) -> list[Edit]:
    if asked is False:
        return [Edit.asked("inference_mode", "Kept the model in training mode, as saved.", "inference_mode", kept)]
    edits = []
    if program.is_scripted and program.has_training_flags:
        summary = "Put the module in eval mode; it was saved in training mode."
        edits.append(Edit.inferred("inference_mode", summary, "A scripted module keeps the code of both modes."))
    change = f"Ran {listed(switched)} as in eval mode." if switched else "No operator in it has an eval mode."
    if asked and (switched or not program.is_scripted):
        edits.append(Edit.asked("inference_mode", change, "inference_mode", switched))
    elif not program.is_scripted:
        summary = (
            f"The model was recorded in training mode, or has training behaviour hard-coded. {change} The file holds "
            "only the branches that were taken, so any code under `if self.training` stays as in training: if "
            f"there is such code, call eval() and save the model again. {_SETTLE_IT}"
        )
        evidence = "Its modules or its operators have their training flag set."
        edits.append(Edit.assumed("inference_mode", summary, evidence, switched))
    elif switched:
        summary = f"The code asks for training behaviour even in eval mode. {change} {_SETTLE_IT}"
        edits.append(Edit.assumed("inference_mode", summary, "Their training flag is a constant.", switched))
    edits = [edit.on_both_sides() for edit in edits]
    if kept:
        summary = (
            f"The code calls {listed(kept)} in training mode even in eval mode, so it uses the statistics of its "
            "input, and that is kept. Set `inference_mode` to true to use the running statistics instead."
        )
        edits.append(Edit.assumed("batch_norm", summary, "Its training flag is a constant.", kept))
    return edits
