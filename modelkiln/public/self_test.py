"""A GPU's self-test: the example's engine is built, run and checked on it, in the real sandbox."""

import tempfile
from pathlib import Path

from modelkiln.contract.gpus import Gpu
from modelkiln.contract.options import Options
from modelkiln.examples import EXAMPLE
from modelkiln.public.local import LocalJob
from modelkiln.service.settings import Settings

_SECONDS = 600  # A driver that hangs must not hold up jobs for as long as a large model's build may.


def self_test(gpu: Gpu, scratch: Path | None = None) -> str | None:
    """Test a GPU. Returns a sentence on why it cannot take engine jobs, or None if it can."""
    settings = Settings(job_seconds=_SECONDS, build_seconds=_SECONDS)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        job = LocalJob(Path(folder), lambda _stage, _progress: None, settings)
        try:
            error = job.run("convert", {EXAMPLE.name: EXAMPLE}, Options(tensorrt=True), None, gpu).error
        except OSError as failure:
            return f"{gpu.name} could not be tested: {failure}."
    return f"{gpu.name} failed its self-test. {error.message}" if error else None
