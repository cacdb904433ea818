"""Run the conversion pipeline in this process, and look at what it made."""

import shutil
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from modelkiln.contract.options import Options
from modelkiln.contract.steps import INITIAL_STATE, MODEL, Launch, Outcome, StepLimits, StepRequest, Workspace
from modelkiln.conversion import pipeline
from modelkiln.conversion.hosting.process import HostLauncher

RETREATS = ("step_left_out", "batch_kept")


@dataclass
class Converted:
    outcome: Outcome
    output: Path

    @property
    def report(self):
        return self.outcome.report

    @property
    def error(self):
        return self.outcome.error

    @property
    def model(self):
        return onnx.load(self.output / MODEL)

    @property
    def operators(self):
        return [node.op_type for node in self.model.graph.node]

    @property
    def said(self):
        return " ".join(self.report.decisions + self.report.warnings)

    def names(self, side):
        return [spec.name for spec in getattr(self.report, side)]

    def passed(self, *backing_off):
        """`backing_off` has the kinds of retreat that the test expects. Any other would hide a broken step."""
        if self.error:
            raise AssertionError(f"{self.error.code}: {self.error.message}")
        assert self.report.validation.verdict == "passed"
        retreats = {edit.kind: edit.summary for edit in self.report.edits if edit.kind in RETREATS}
        assert retreats.keys() == set(backing_off), retreats
        return self

    def failed(self, code, *mentions):
        assert self.error is not None, f"succeeded: {self.report.decisions}"
        assert self.error.code == code, self.error
        assert self.error.hint
        for word in mentions:
            assert word in self.error.model_dump_json(), self.error
        return self

    def run(self, *arrays, **by_name):
        """Outputs by name. Arrays without a name go to the inputs in order."""
        session = onnxruntime.InferenceSession(self.output / MODEL)
        feed = {spec.name: array for spec, array in zip(session.get_inputs(), arrays, strict=False)} | by_name
        return dict(zip((spec.name for spec in session.get_outputs()), session.run(None, feed), strict=True))

    def stream(self, feeds, model=MODEL):
        """The other outputs of consecutive calls, with the state fed back. A state with one row gets the batch's."""
        session = onnxruntime.InferenceSession(self.output / model)
        names, shapes = [spec.name for spec in session.get_outputs()], {x.name: x.shape for x in session.get_inputs()}
        sizes = {at: size for name, x in feeds[0].items() for at, size in zip(shapes[name], x.shape, strict=True)}
        state, results = dict(np.load(self.output / INITIAL_STATE)), []
        for name in state:
            if "batch" in shapes[name]:
                state[name] = state[name].repeat(sizes["batch"], shapes[name].index("batch"))
        for feed in feeds:
            results.append(dict(zip(names, session.run(None, feed | state), strict=True)))
            state = {pair.input: results[-1].pop(pair.output) for pair in self.report.state}
        return results

    def only_output(self, *arrays, **by_name):
        (result,) = self.run(*arrays, **by_name).values()
        return result


def convert(path, samples=None, limits=None, step="convert", may_run_code=True, **options):
    """`path` is a file, or a folder whose content is the upload. The workspace is made beside it.

    `samples` are arrays by name, or a folder of files.
    """
    workspace = Workspace(Path(tempfile.mkdtemp(prefix="workspace-", dir=path.parent)))
    workspace.create()
    if path.is_dir():
        shutil.copytree(path, workspace.upload, dirs_exist_ok=True)
    else:
        shutil.copy(path, workspace.upload)
    if isinstance(samples, Path):
        shutil.copytree(samples, workspace.sample(0, samples.name))
    elif samples is not None:
        workspace.sample(0, "samples.npz").parent.mkdir(parents=True)
        np.savez(workspace.sample(0, "samples.npz"), **samples)
    request = StepRequest(step=step, options=Options.model_validate(options), limits=limits or StepLimits())
    if not (request.options.code and may_run_code):
        return Converted(pipeline.run(request, workspace), workspace.output)
    with closing(HostLauncher(Launch(root=workspace.root, limits=request.limits))) as hosts:
        return Converted(pipeline.run(request, workspace, hosts=hosts), workspace.output)


def build(converted, **options):
    """The `engine` step on a finished conversion."""
    workspace = Workspace(converted.output.parent / "engine")
    shutil.copytree(converted.output, workspace.upload)
    workspace.create()
    request = StepRequest(step="engine", options=Options.model_validate(options), report=converted.report)
    return Converted(pipeline.run(request, workspace), workspace.output)


def checked(path, samples=None, tensorrt=None, **options):
    """A conversion and its trial build."""
    options["tensorrt"] = {"check": True, **(tensorrt or {})}
    converted = convert(path, samples, **options)
    assert converted.error is None, converted.error
    return build(converted, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=10 * tolerance, atol=tolerance, strict=True)
