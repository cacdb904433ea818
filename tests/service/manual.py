"""Find the manual's examples, and run them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Errors, sizes and times depend on the machine and on the libraries' versions. Shapes and counts do not.
MEASURED = re.compile(r"(?<![\w.])(?:\d+\.\d+(?:e-\d+)?|\d+e-\d+|(?<=error )0|\d+(?= (?:ms|bytes|kB|MB)))(?![\w.]\w)")
# The stages, which on a terminal are a bar that vanishes; and a remark that depends on which of two models was quicker.
NOT_SHOWN = re.compile(r"^(?:\w+…|On this CPU, .*)\n", re.MULTILINE)


def examples_in(page):
    """Each block of commands or of Python on a page: its language, its code, and what is shown as its output."""
    path = ROOT / ("README.md" if page == "README" else f"docs/{page}.md")
    return re.findall(r"```(sh|python)\n(.*?)```\n(?:\n```text\n(.*?)```)?", path.read_text(), re.DOTALL)


def follow(page, service, folder):
    """Run a page's examples in order, and return the standard output of each."""
    return [run_example(*example, service, folder) for example in examples_in(page)]


def run_example(language, code, shown, service, folder):
    """Its standard output. It has to succeed, and to print what is shown."""
    code = code.replace("localhost:8000", service.http.base_url.netloc.decode())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    if shown:
        assert_shows(shown, NOT_SHOWN.sub("", result.stderr) + result.stdout)
    return result.stdout


def assert_shows(shown, printed):
    """`…` in the manual stands for the rest of a line."""
    lines = [re.sub(" +", " ", MEASURED.sub("#", text)).strip().splitlines() for text in (shown, printed)]
    for at, (expected, actual) in enumerate(zip(*lines, strict=False)):
        if expected.endswith("…") and actual.startswith(expected[:-1]):
            lines[1][at] = expected
    assert lines[1] == lines[0]
