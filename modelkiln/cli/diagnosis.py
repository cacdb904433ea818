"""`modelkiln doctor`: try each thing that a job needs."""

import os
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modelkiln.cli.processes import checked_settings
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Report
from modelkiln.contract.versions import library_versions, readable_formats
from modelkiln.examples import EXAMPLE
from modelkiln.isolation import hardware
from modelkiln.isolation.launcher import Launcher
from modelkiln.public.conversion import convert
from modelkiln.public.self_test import self_test
from modelkiln.service.broker import Dispatcher
from modelkiln.service.database import open_database
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage
from modelkiln.service.workers import WorkerRegistry


class _Unavailable(Exception):
    """Raised by a check of an optional part that this machine does not have, so that the check is skipped."""


def run(data: Path | None) -> int:
    if data:
        os.environ["MODELKILN_DATA_DIR"] = str(data)
    settings = checked_settings()
    checks: dict[str, tuple[Callable[[], str], str]] = {
        "database": (partial(_database, settings), "Check MODELKILN_DATABASE_URL."),
        "storage": (partial(_storage, settings), "Check MODELKILN_STORAGE_URL and its credentials."),
        "broker": (partial(_broker, settings), "Check MODELKILN_BROKER_URL."),
        "sandbox": (partial(_sandbox, settings), "Use Linux 5.13 or later with Landlock on, and install libseccomp."),
        "conversion": (_conversion, "Install Modelkiln again."),
        "trial build": (_trial_build, "Install modelkiln[tensorrt-rtx] again."),
        "engine": (partial(_engine, settings), "docs/tensorrt.md says what a GPU worker needs."),
    }
    has_failed = False
    for name, (check, cure) in checks.items():
        try:
            verdict, said = "ok", check()
        except _Unavailable as absence:
            verdict, said = "skip", str(absence)
        except Exception as error:  # Each library has errors of its own.
            hint = error.failure.hint if isinstance(error, ModelkilnError) else cure
            has_failed, verdict, said = True, "FAIL", f"{gist(error, 600).rstrip('.')}. {hint}"
        print(f"{verdict:<5}{name:<13}{said}", flush=True)
    return int(has_failed)


def _database(settings: Settings) -> str:
    database = open_database(settings)
    return f"{database.dialect.name}, up to date; live workers: {len(WorkerRegistry(database).alive())}"


def _storage(settings: Settings) -> str:
    storage, prefix = Storage(settings), f"doctor/{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as folder:
        storage.fetch(storage.save(EXAMPLE, f"{prefix}/file")["key"], copy := Path(folder, "copy"))
        storage.delete(prefix)
        if copy.read_bytes() != EXAMPLE.read_bytes():
            raise OSError("a file that was read back differs from what was written")
    return "a file was written, read and deleted"


def _broker(settings: Settings) -> str:
    Dispatcher(settings).check()
    return "it answers" if settings.broker_url else "the embedded one, in the data folder"


def _require_conversion_libraries() -> None:
    if "onnxruntime" not in library_versions():
        raise _Unavailable("this installation has only the API")


def _sandbox(settings: Settings) -> str:
    _require_conversion_libraries()
    with Launcher() as launcher:
        confinement = launcher.confinement()
    if lacking := [
        name for name, has in (("Landlock", confinement.landlock_abi), ("seccomp", confinement.seccomp)) if not has
    ]:
        raise (OSError if settings.require_sandbox else _Unavailable)(f"jobs run without {' and '.join(lacking)}")
    return f"Landlock ABI {confinement.landlock_abi} and seccomp"


def _convert_example(**options: object) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        return convert(EXAMPLE, folder, options).report


def _conversion() -> str:
    _require_conversion_libraries()
    return f"the example's validation {_convert_example().validation.verdict}; reads {listed(readable_formats())}"


def _trial_build() -> str:
    if not hardware.has_tensorrt_rtx():
        raise _Unavailable("modelkiln[tensorrt-rtx] is not installed")
    engine = _convert_example(tensorrt="check").engine
    return f"{engine and engine.builder} built the example"


def _engine(settings: Settings) -> str:
    inventory, absent = hardware.gpu_inventory(), OSError if "gpu" in settings.queues else _Unavailable
    if not (inventory.gpus or inventory.faults):
        raise absent("NVIDIA's driver lists no GPU")
    if not hardware.has_tensorrt():
        raise absent("modelkiln[tensorrt] is not installed")
    if faults := [*inventory.faults, *filter(None, map(self_test, inventory.gpus))]:
        raise OSError(" ".join(dict.fromkeys(faults)))
    return f"the example was built, run and matched on {listed(gpu.name for gpu in inventory.gpus)}"
