"""The service's own log: one JSON object to a line, or plain text on a terminal."""

import json
import logging
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from modelkiln.service.settings import Settings

current_job: ContextVar[str | None] = ContextVar("current_job", default=None)

_JOB_ID = re.compile(r"\b[Jj]ob(?: |s/)([0-9a-f]{32})\b")
_CHATTY = ("alembic", "celery.app.trace", "celery.worker.strategy", "httpx")


class _JsonFormatter(logging.Formatter):
    """A log formatter that writes each record as one JSON object, with the id of the job that it concerns."""

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
            # The server's own lines name a job only in the request's path.
            "job_id": current_job.get() or next(iter(_JOB_ID.findall(message)), None),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in entry.items() if value})


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    is_text = settings.log_format == "text" or (settings.log_format is None and sys.stderr.isatty())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s") if is_text else _JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("uvicorn", "uvicorn.access"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.WARNING)
