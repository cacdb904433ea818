"""The embedded broker: kombu's filesystem transport, with messages that appear whole.

The stock transport writes a message under its final name. A worker can then read it while it is still empty,
and an empty message kills the worker.
"""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class Channel(filesystem.Channel):  # type: ignore[misc]
    """A kombu channel that writes each message under a temporary name, then renames it."""

    def _put(self, queue: str, payload: Any, **_options: Any) -> None:
        draft = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4().hex}.draft")
        draft.write_text(dumps(payload), encoding="utf-8")
        draft.rename(draft.with_name(f"{draft.stem}.{queue}.msg"))


class Transport(filesystem.Transport):  # type: ignore[misc]
    """kombu's filesystem transport, with the channel that writes atomically."""

    Channel = Channel
