"""Find the manual's examples, and run them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples_in(page):
    """Each block of code on a page, with its language."""
    path = ROOT / ("README.md" if page == "README" else f"docs/{page}.md")
    return re.findall(r"```(\w+)\n(.*?)```", path.read_text(), re.DOTALL)


def run_example(language, code, service, folder):
    """What it prints. It has to succeed."""
    code = code.replace("localhost:8000", service.http.base_url.netloc.decode())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
