"""A client for the service."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from modelkiln.contract.errors import Failure, ModelkilnError, gist
from modelkiln.contract.job import UNFINISHED, Job
from modelkiln.contract.report import Inspection
from modelkiln.public.errors import ServiceUnreachable
from modelkiln.public.request import OnProgress, OptionsLike, PathLike, Paths, as_options, named_files, sample_files

_TRY_AGAIN = {429, 502, 503, 504}
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
_POLL_SECONDS = 30
_PROGRESS_POLL_SECONDS = 0.5

_Answer = TypeVar("_Answer")
_Model = TypeVar("_Model", bound=BaseModel)


class _RetryableError(Exception):
    """Raised for a failure that another try may cure. `seconds` is the pause that the service asked for."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


class Client:
    """An HTTP client for a Modelkiln service.

    Every call is tried again after a lost connection or a busy answer, and none makes a second job for that.

    Raises `ModelkilnError` if the service refuses a request, and `ServiceUnreachable` once the retries are used up.
    """

    def __init__(
        self, url: str = "http://localhost:8000", api_key: str | None = None, *, retries: int = 5, timeout: float = 600
    ) -> None:
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._retries = retries
        self._http = httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=10),
            follow_redirects=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, model: Paths, options: OptionsLike = None, samples: Paths | None = None) -> Job:
        """Upload a model and queue its conversion. `model` and `samples` are each a file, a folder, or several."""
        return self._upload(Job, "v1/jobs", model, options, samples)

    def inspect(self, model: Paths, options: OptionsLike = None) -> Inspection:
        return self._upload(Inspection, "v1/inspect", model, options, None)

    def rerun(
        self, job: Job | str, options: OptionsLike = None, *, files: Paths | None = None, samples: Paths | None = None
    ) -> Job:
        """Convert a job's upload again with these options, and with any further files and samples.

        If files or samples are added and `options` is None, the job's own options stay.
        """
        if files or samples:
            return self._upload(Job, f"{_path(job)}/rerun", files, options, samples)
        body = as_options(options).as_given()
        return self._call(Job, "POST", f"{_path(job)}/rerun", json=body, headers={"Idempotency-Key": uuid.uuid4().hex})

    def get(self, job: Job | str) -> Job:
        return self._call(Job, "GET", _path(job))

    def cancel(self, job: Job | str) -> Job:
        return self._call(Job, "POST", f"{_path(job)}/cancel")

    def delete(self, job: Job | str) -> None:
        self._with_retries(lambda: _raise_for_status(self._http.delete(_path(job))))

    def wait(self, job: Job | str, timeout: float | None = None, on_progress: OnProgress | None = None) -> Job:
        """Wait for a job to end, and return it whether it succeeded or not.

        Raises `TimeoutError` after `timeout` seconds, and the job goes on.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            seconds = min(_PROGRESS_POLL_SECONDS if on_progress else _POLL_SECONDS, max(deadline - time.monotonic(), 0))
            job = self._call(Job, "GET", _path(job), params={"wait": seconds})
            if job.status not in UNFINISHED:
                return job
            if on_progress:
                on_progress(job.stage or job.status, job.progress)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job.id} is still {job.status}.")

    def download(self, job: Job, name: str = "model.onnx", to: PathLike = ".") -> Path:
        """Download one of a job's artifacts, and return its path.

        `to` is a folder or a file. The file appears only once its SHA-256 is the one that the job lists.
        """
        artifact = next((artifact for artifact in job.artifacts if artifact.name == name), None)
        if artifact is None:
            hint = f"Its status is {job.status}, and its artifacts are {[artifact.name for artifact in job.artifacts]}."
            raise ModelkilnError("not_found", f"Job {job.id} has no artifact {name!r}.", hint)
        path = Path(to, Path(name).name) if Path(to).is_dir() else Path(to)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")

        def fetch() -> None:
            digest = hashlib.sha256()
            with self._http.stream("GET", f"{_path(job)}/artifacts/{name}") as answer, draft.open("wb") as file:
                for data in _raise_for_status(answer).iter_bytes():
                    digest.update(data)
                    file.write(data)
            if digest.hexdigest() != artifact.sha256:
                raise _RetryableError(f"{name} arrived damaged")

        try:
            self._with_retries(fetch)
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _upload(
        self, kind: type[_Model], route: str, model: Paths | None, options: OptionsLike, samples: Paths | None
    ) -> _Model:
        named = [("files", name, path) for name, path in (named_files(model) if model is not None else {}).items()]
        named += [("samples", name, path) for name, path in sample_files(samples)]
        data = {} if options is None else {"options": as_options(options).model_dump_json(exclude_unset=True)}
        with contextlib.ExitStack() as opened:  # httpx rewinds them for each try.
            files = [(part, (name, opened.enter_context(path.open("rb")))) for part, name, path in named]
            return self._call(
                kind, "POST", route, files=files, data=data, headers={"Idempotency-Key": uuid.uuid4().hex}
            )

    def _call(self, kind: type[_Model], method: str, route: str, **request: Any) -> _Model:
        answer = self._with_retries(lambda: _raise_for_status(self._http.request(method, route, **request)))
        try:
            return kind.model_validate_json(answer.content)
        except ValidationError as error:
            raise ServiceUnreachable(f"{self._http.base_url} did not answer like a Modelkiln service.") from error

    def _with_retries(self, ask: Callable[[], _Answer]) -> _Answer:
        tries = 0
        while True:
            try:
                return ask()
            except (httpx.RequestError, _RetryableError) as error:
                if tries == self._retries or isinstance(error, httpx.UnsupportedProtocol):
                    raise ServiceUnreachable(f"{self._http.base_url} cannot be used: {gist(error)}") from error
                time.sleep(
                    min(max(getattr(error, "seconds", 0), _FIRST_PAUSE_SECONDS * 2**tries), _LONGEST_PAUSE_SECONDS)
                )
                tries += 1


def _path(job: Job | str) -> str:
    return f"v1/jobs/{job if isinstance(job, str) else job.id}"


def _raise_for_status(answer: httpx.Response) -> httpx.Response:
    if answer.is_success:
        return answer
    try:
        failure = Failure.model_validate_json(answer.read())
    except ValidationError:  # A proxy's own page.
        failure = None
    said = failure.message if failure else f"it answered {answer.status_code}"
    if answer.status_code in _TRY_AGAIN:
        seconds = answer.headers.get("retry-after", "")
        raise _RetryableError(said, float(seconds) if seconds.isdecimal() else 0)
    if failure is None or answer.is_server_error:
        raise ServiceUnreachable(f"{answer.url} cannot be used: {said}")
    raise ModelkilnError(failure.code, failure.message, failure.hint, **failure.details)
