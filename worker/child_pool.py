"""The processes that a worker runs its steps in, and their folders."""

import contextlib
import fcntl
import logging
import queue
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from modelkiln.contract.gpus import Gpu
from modelkiln.contract.steps import Confinement, Launch
from modelkiln.isolation.child import Child
from modelkiln.isolation.launcher import Launcher
from modelkiln.service.settings import Settings

_LOCK = "lock"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2  # Between making a folder and locking it.

_log = logging.getLogger(__name__)


class ChildPool:
    """The supplier of a worker's child processes, with their folders, warm spares and GPU locks."""

    def __init__(self, settings: Settings, *, converts: bool) -> None:
        self._settings, self._converts = settings, converts
        self._converter = Launcher(
            with_tensorflow=settings.preload_tensorflow, with_huggingface=settings.preload_huggingface
        )
        self._builder = Launcher()  # TensorRT is kept apart from TensorFlow, which brings CUDA symbols of its own.
        self._spares: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self.folder = settings.folder(f"work/{uuid.uuid4().hex}")
        self._lock = (self.folder / _LOCK).open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def warm_up(self) -> Confinement:
        confinement = (self._converter if self._converts else self._builder).confinement()
        self.start_spare()
        return confinement

    @property
    def may_run_code(self) -> bool:
        return self._converts and self._settings.allow_code and self._converter.confinement().holds_code

    def start_spare(self) -> None:
        """Start a process ahead of the next job, which then finds TensorFlow and ONNX Runtime warmed up."""
        settings = self._settings
        if self._converts and settings.preload_tensorflow and self._spares.qsize() < settings.concurrency:
            try:
                self._spares.put(self._start(self._converter, rehearse=True))
            except OSError as error:
                _log.warning("No spare process could be started: %s", error)

    def for_a_conversion(self) -> Child:
        with contextlib.suppress(queue.Empty):
            spare = self._spares.get_nowait()
            if spare.has_rehearsed():
                return spare
            self.dispose(spare)  # Waiting for it would take longer than starting afresh.
        return self._start(self._converter)

    def for_an_engine(self, gpu: Gpu | None) -> Child:
        return self._start(self._builder, gpu)

    def _start(self, launcher: Launcher, gpu: Gpu | None = None, *, rehearse: bool = False) -> Child:
        root, limits = self.folder / uuid.uuid4().hex, self._settings.step_limits()
        may_run_code = launcher is self._converter and self.may_run_code
        return launcher.start(Launch(root=root, limits=limits, gpu=gpu, may_run_code=may_run_code, rehearse=rehearse))

    def dispose(self, child: Child) -> None:
        child.stop()
        shutil.rmtree(child.workspace.root, ignore_errors=True)

    def close(self) -> None:
        while not self._spares.empty():
            self._spares.get().stop()
        self._converter.close()
        self._builder.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def remove_abandoned_folders(self) -> None:
        """Delete the folders of workers that were killed, which no longer hold their lock."""
        for folder in self.folder.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                    with _locked(folder / _LOCK):
                        shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def lock_gpu(self, gpus: Sequence[Gpu], while_waiting: Callable[[], None]) -> Iterator[Gpu | None]:
        """Lock the first free one of `gpus` against this machine's other builds, which would spoil its timings."""
        with contextlib.ExitStack() as held:
            chosen = None
            while gpus and not (chosen := self._first_free(gpus, held)):
                while_waiting()
                time.sleep(_POLL_SECONDS)
            yield chosen

    def _first_free(self, gpus: Sequence[Gpu], held: contextlib.ExitStack) -> Gpu | None:
        for gpu in gpus:
            with contextlib.suppress(BlockingIOError):
                held.enter_context(_locked(self._settings.folder("gpus") / gpu.uuid))
                return gpu
        return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
