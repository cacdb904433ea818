"""Find the model among the uploaded files, by their content and without any framework."""

from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import StepLimits, Workspace
from modelkiln.conversion.recognise.choice import choose_model
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.recognise.unpack import unpack
from modelkiln.conversion.recognise.unused import record_skipped_archives, record_unused_files

__all__ = ["FoundModel", "recognise", "record_unused_files"]


def recognise(workspace: Workspace, options: Options, limits: StepLimits, findings: Findings) -> FoundModel:
    files = unpack(workspace.upload, workspace.scratch / "unpacked", limits)
    record_skipped_archives(files, findings)
    return choose_model(files, options, findings)
