import json
import re
import subprocess
from typing import get_args

import onnx
import pytest
from pydantic import ByteSize, TypeAdapter

from modelkiln.contract.errors import ErrorCode
from modelkiln.contract.options import Options, PreprocessOptions, TensorRTOptions
from modelkiln.service.settings import Settings
from tests import onnx_models
from tests.service.manual import ROOT, examples_in, run_example

in_bytes = TypeAdapter(ByteSize).validate_python

README = (ROOT / "README.md").read_text()
RECIPES = [
    pytest.param(language, code, id=f"{page}-{number}")
    for page in ("recipes", "clients", "compare")
    for number, (language, code) in enumerate(examples_in(page))
]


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


@pytest.mark.parametrize(
    ("language", "code"), [*RECIPES, ("sh", re.search(r"`(?:\S+/)(modelkiln convert [^`]+)`", README)[1])]
)
def test_each_recipe_runs(service, find_program, tmp_path, language, code):
    find_program("curl"), find_program("jq")
    for name in ("model.h5", "candidate.onnx"):
        (tmp_path / name).write_bytes(onnx_models.doubling())
    run_example(language, code, service, tmp_path)


def test_every_setting_and_option_is_described():
    pages = {Settings: "operations", Options: "options", PreprocessOptions: "samples", TensorRTOptions: "tensorrt"}
    for model, page in pages.items():
        text = (ROOT / f"docs/{page}.md").read_text().lower()
        assert [name for name in model.model_fields if f"`{name}`" not in text] == []


def test_the_table_of_settings_has_only_real_ones_with_their_defaults():
    table = (ROOT / "docs/operations.md").read_text().split("## Settings")[1].split("\n## ")[0]
    for names, shown in re.findall(r"^\| (`[A-Z_`, ]+) \| (.*?) \|", table, re.MULTILINE):
        defaults = [Settings.model_fields[name.strip("` ").lower()].default for name in names.split(",")]
        if all(isinstance(default, int | float) for default in defaults):
            figures = [each.strip("` ") for each in shown.split(",")]
            assert [in_bytes(each) if "iB" in each else json.loads(each) for each in figures] == defaults


def test_each_error_code_and_no_other_has_a_section_or_a_row():
    described = re.findall(r"^(?:### |\| `)([a-z_]+)", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert set(described) == set(get_args(ErrorCode))


def test_the_guide_to_triton_prints_what_it_shows(service, tmp_path):
    (tmp_path / "model.h5").write_bytes(onnx_models.doubling())
    command, (_, shown) = examples_in("triton")
    assert run_example(*command, service, tmp_path) == shown


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if section else []
            assert not section or section in (
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ), (page.name, section)
