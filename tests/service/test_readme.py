import re
import subprocess
from pathlib import Path

import onnx
import pytest

from tests import onnx_models

README = (Path(__file__).parents[2] / "README.md").read_text()


@pytest.fixture
def run_recipe(service, find_program, tmp_path):
    find_program("curl")
    recipe = re.search(r"```sh\n(curl .*?)```", README, re.DOTALL)[1]

    def run(content):
        (tmp_path / "model.h5").write_bytes(content)
        command = recipe.replace("localhost:8000", service.http.base_url.netloc.decode())
        return subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_the_recipe_leaves_a_model(run_recipe, tmp_path):
    assert run_recipe(onnx_models.doubling()).returncode == 0
    onnx.checker.check_model(tmp_path / "model.onnx")


def test_on_a_failure_the_recipe_shows_the_hint_and_leaves_nothing(run_recipe, tmp_path):
    result = run_recipe(b"version https://git-lfs.github.com/spec/v1\n")
    assert (result.returncode, "git lfs pull" in result.stdout) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.h5"]
