"""Stop Python code that takes too long."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TimeIsUp(BaseException):
    """The time has run out. It is no `Exception`, since libraries catch those and go on."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeIsUp` in the block once it has taken this long. Only the main thread gets signals, so only there."""

    def interrupt(*_signal: object) -> None:
        raise TimeIsUp

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
