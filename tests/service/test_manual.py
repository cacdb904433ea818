import json
import re
import subprocess
from typing import get_args

import onnx
import pytest
from pydantic import ByteSize, TypeAdapter
from typer.main import get_command

from modelkiln.cli.main import app
from modelkiln.contract.errors import ErrorCode
from modelkiln.contract.options import Options, PreprocessOptions, TensorRTOptions, TritonOptions
from modelkiln.contract.report import Report
from modelkiln.service.settings import Settings
from tests import onnx_models
from tests.service.manual import ROOT, assert_shows

in_bytes = TypeAdapter(ByteSize).validate_python

README = (ROOT / "README.md").read_text()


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


def first_column(page, heading):
    """The names in backticks that begin the rows of each table with this heading."""
    tables = re.findall(rf"^\| {heading} \|.*?\n\n", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE | re.DOTALL)
    cells = (row.split("|")[1] for table in tables for row in table.strip().splitlines()[2:])
    return {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}


@pytest.mark.parametrize(
    ("model", "page", "heading", "in_the_text"),
    [
        (Settings, "operations", "Setting", []),
        (Options, "options", "Key", []),
        (PreprocessOptions, "samples", "Key of `preprocess`", ["columns"]),
        (TensorRTOptions, "tensorrt", "Key of `tensorrt`", []),
        (TritonOptions, "triton", "Key of `triton`", []),
    ],
)
def test_a_table_has_every_key_and_no_other(model, page, heading, in_the_text):
    assert {name.lower() for name in first_column(page, heading)} == model.model_fields.keys() - in_the_text
    assert [name for name in in_the_text if f"`{name}`" not in (ROOT / f"docs/{page}.md").read_text()] == []


def test_the_table_of_options_has_every_choice():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)", (ROOT / "docs/options.md").read_text(), re.MULTILINE))
    for name, schema in Options.model_json_schema()["properties"].items():
        choices = [choice for part in schema.get("anyOf", [schema]) for choice in part.get("enum", ())]
        assert [choice for choice in choices if f"`{choice}`" not in rows[name]] == [], name


def test_the_tables_of_routes_and_of_the_report_agree_with_the_schema(service):
    def plain(route):
        return re.sub(r"\{.*?\}|\?.*|^[A-Z]+ ", "", route)

    schema = service.http.get("/openapi.json").json()
    assert set(map(plain, first_column("api", "Route"))) == set(map(plain, schema["paths"]))
    assert first_column("api", "In `report`") == Report.model_fields.keys()


def test_every_flag_of_convert_is_described():
    flags = {flag for each in get_command(app).commands["convert"].params for flag in each.opts if "--" in flag}
    text = (ROOT / "docs/clients.md").read_text()
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", text)] == []


def test_the_manual_has_only_options_that_are_valid():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for text in re.findall(r'(?:`|```json\n)(\{"\w+": [^`…]*\})\n?`', page.read_text()):
            if "..." not in text and text.split('"')[1] in Options.model_fields:
                assert Options.parse(text).as_given().keys() == json.loads(text).keys()


@pytest.mark.parametrize("printed", ["x float32[1, 4]: 0.5 ms", "x float32[batch, 3]: 0.5 ms", "x float32[batch, 4]"])
def test_an_example_that_prints_something_else_fails(printed):
    assert_shows("x float32[batch, 4]: 0.5 ms", "x float32[batch, 4]: 12 ms")
    with pytest.raises(AssertionError):
        assert_shows("x float32[batch, 4]: 0.5 ms", printed)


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


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if section else []
            assert not section or section in (
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ), (page.name, section)
