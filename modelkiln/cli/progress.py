"""Show a conversion's stages on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from modelkiln.public.request import OnProgress

_SHARE_DONE = {
    "recognise": 0.05,
    "load": 0.1,
    "export": 0.35,
    "optimise": 0.55,
    "validate": 0.65,
    "reduce": 0.8,
    "profile": 0.85,
    "build": 0.85,
    "verify": 0.95,
    "download": 0.98,
}


@contextlib.contextmanager
def display() -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield _plain_lines()
        return
    columns = (SpinnerColumn(), TextColumn("{task.description:<10}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("starting", total=1)
        yield lambda stage, fraction: progress.update(
            task, description=stage, completed=_SHARE_DONE.get(stage) if fraction is None else 0.99 * fraction
        )


def _plain_lines() -> OnProgress:
    seen = set()

    def show(stage: str, _fraction: float | None) -> None:
        if stage not in seen:
            seen.add(stage)
            print(f"{stage}…", file=sys.stderr)

    return show
