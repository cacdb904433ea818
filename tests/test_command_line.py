import inspect
import json
import os
import pty
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx.convert

from modelkiln.cli import tf2onnx_flags
from tests import onnx_models
from tests.conversion.graphs import conv, new_graph, placeholder, save_checkpoint
from tests.service.harness import MODELKILN


def modelkiln(*arguments, cwd):
    return subprocess.run([MODELKILN, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_tf2onnx_command_line_works_as_it_is(tmp_path):
    with new_graph() as session:
        tf.identity(conv(placeholder(None, None, None, 3, name="x"), 2, "conv"), "y")
        save_checkpoint(session, tmp_path)
    flags = "--inputs x:0[1,8,6,3] --outputs y:0 --opset 13 --rename-inputs image --inputs-as-nchw x:0 --large_model"

    result = modelkiln(
        "convert", "--checkpoint", "upload/model.ckpt.meta", "--output", "net.onnx", *flags.split(), cwd=tmp_path
    )

    assert (result.returncode, result.stdout) == (0, "net.onnx: validation passed\n"), result.stderr
    model = onnx.load(tmp_path / "net.onnx")
    assert (model.opset_import[0].version, onnx.printer.to_text(model.graph).split(" =>")[0].partition("(")[2]) == (
        13,
        "float[1,3,8,6] image)",
    )
    assert {path.name for path in tmp_path.iterdir()} == {"upload", "net.onnx"}


def test_every_flag_of_tf2onnx_is_taken_or_refused_with_a_hint(tmp_path):
    theirs = set(re.findall(r'add_argument\("(--[\w-]+)"', inspect.getsource(tf2onnx.convert.get_args)))
    ours = set(re.findall(r"--[\w-]+", modelkiln("convert", "--help", cwd=tmp_path).stdout))
    assert len(theirs) > 25
    assert theirs <= {*ours, *tf2onnx_flags._ACCEPTED, *tf2onnx_flags._REFUSED}
    result = modelkiln("convert", "--keras", "m.h5", "--custom-ops=Foo", cwd=tmp_path)
    assert (result.returncode, "Cut them off" in result.stderr) == (2, True)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_lines(tmp_path):
    (tmp_path / "m.onnx").write_bytes(onnx_models.doubling())
    assert "export…\noptimise…\n" in modelkiln("convert", "m.onnx", cwd=tmp_path).stderr
    screen, terminal = pty.openpty()
    subprocess.run(
        [MODELKILN, "convert", "m.onnx"], cwd=tmp_path, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True
    )
    assert "━" in os.read(screen, 2**16).decode(errors="replace")


def test_a_model_that_was_not_shown_right_never_gets_the_usual_name(tmp_path):
    noisy = onnx_models.parse("g (float[N, 3] x) => (float[N, 3] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    (tmp_path / "noisy.onnx").write_bytes(noisy.SerializeToString())

    result = modelkiln("convert", "noisy.onnx", "-o", "out", cwd=tmp_path)

    assert result.returncode == 1
    assert "validation_failed" in result.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.onnx")] == ["model.unverified.onnx"]


def test_a_failed_run_sets_aside_what_an_earlier_one_wrote(tmp_path):
    (tmp_path / "good.onnx").write_bytes(onnx_models.doubling())
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    options = ["--options", '{"validation": {"atol": 0.1}}']
    result = modelkiln("convert", "good.onnx", "-o", "out", "--precision", "fp16", "--strict", *options, cwd=tmp_path)
    assert result.stdout == "out/model.fp16.onnx: validation passed\n"
    asked = {entry.key: entry.value for entry in onnx.load(tmp_path / "out/model.onnx").metadata_props}
    assert json.loads(asked["modelkiln.options"])["validation"] == {"atol": 0.1, "strict": True}
    (tmp_path / "out/notes.txt").write_text("mine")
    earlier = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.name != "notes.txt"}

    result = modelkiln("convert", "bad.onnx", "-o", "out", cwd=tmp_path)

    assert (result.returncode, "is now in out/previous" in result.stderr) == (1, True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"job.log", "notes.txt", "previous", "report.json"}
    assert {path.name: path.read_bytes() for path in (tmp_path / "out/previous").iterdir()} == earlier
    assert modelkiln("convert", "bad.onnx", "-o", "good.onnx", "--precision", "fp3", cwd=tmp_path).returncode == 1
    assert ((tmp_path / "good.onnx").exists(), (tmp_path / "previous/good.onnx").exists()) == (False, True)


def test_a_reduced_model_stays_beside_later_results_only_if_they_are_of_the_same_model(tmp_path):
    for factor in (2, 3):
        (tmp_path / f"{factor}.onnx").write_bytes(onnx_models.doubling(factor))
    modelkiln("convert", "2.onnx", "-o", "out", "--precision", "fp16", cwd=tmp_path)
    for name, place in (("2.onnx", "out"), ("3.onnx", "out/previous")):
        assert modelkiln("convert", name, "-o", "out", cwd=tmp_path).returncode == 0
        assert list(tmp_path.rglob("model.fp16.onnx")) == [tmp_path / place / "model.fp16.onnx"]


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [(["convert", "-o", "m.plan"], "Add --tensorrt"), (["inspect", "--options", "@absent.json"], "cannot be read")],
)
def test_a_slip_in_a_command_is_named_and_nothing_is_written(tmp_path, arguments, mention):
    (tmp_path / "m.onnx").write_bytes(onnx_models.doubling())
    result = modelkiln(*arguments, "m.onnx", cwd=tmp_path)
    assert (result.returncode, mention in result.stderr, len(list(tmp_path.iterdir()))) == (1, True, 1)


def test_a_model_may_have_more_weights_than_the_shell_allows_open_files(tmp_path):
    weights = {f"w{at}": np.full(300, at, np.float32) for at in range(200)}
    nodes = " ".join(f"t{at + 1} = Add(t{at}, w{at})" for at in range(200))
    path = onnx_models.saved(tmp_path, f"g (float[N, 300] t0) => (float[N, 300] t200) {{ {nodes} }}", **weights)
    limited = ["prlimit", "--nofile=128:", MODELKILN, "convert", path, "-o", "out", "--precision", "fp16"]
    result = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_each_model_gets_a_folder_and_a_row_and_one_that_fails_stops_no_other(tmp_path):
    for folder, content in (("a", b"no model"), ("b", onnx_models.doubling())):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "net.onnx").write_bytes(content)

    result = modelkiln("convert", "--each", "a/net.onnx", "b/net.onnx", "-o", "out", cwd=tmp_path)

    rows = [row.split() for row in result.stdout.splitlines()[1:]]
    assert (result.returncode, [(row[0], row[-1]) for row in rows]) == (
        1,
        [("a/net.onnx", "out/net"), ("b/net.onnx", "out/net-2")],
    )
    assert (rows[0][1] != "passed", rows[1][1:4]) == (True, ["passed", "0", "0"])
    onnx.checker.check_model(tmp_path / "out/net-2/model.onnx")


def test_compare_prints_each_outputs_error_and_exits_with_the_verdict(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/own.onnx").write_bytes(onnx_models.doubling())
    (tmp_path / "wrong.onnx").write_bytes(onnx_models.doubling(2.01))
    (tmp_path / "folder/right.onnx").write_bytes(onnx_models.doubling())

    result = modelkiln("compare", "folder/own.onnx", "wrong.onnx", cwd=tmp_path)
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[1].split()[::3], lines[-1]) == (1, ["y", "failed"], "wrong.onnx: failed")
    assert np.load(tmp_path / "failing_input.npz")["x"].shape == (1, 3)

    result = modelkiln("compare", "folder", "folder/right.onnx", "--json", cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["status"]) == (0, "passed")
    assert not (tmp_path / "failing_input.npz").exists()


def test_converting_does_not_overwrite_its_own_input(tmp_path):
    (tmp_path / "model.onnx").write_bytes(onnx_models.doubling())
    assert modelkiln("convert", "model.onnx", cwd=tmp_path).returncode == 1
    assert (tmp_path / "model.onnx").read_bytes() == onnx_models.doubling()


def test_inspect_prints_the_analysis_of_a_folder(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/m.onnx").write_bytes(onnx_models.doubling())
    assert json.loads(modelkiln("inspect", "export", cwd=tmp_path).stdout)["inputs"][0]["name"] == "x"


def test_the_wheel_holds_every_source_file(tmp_path):
    root = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=root, check=True)

    sources = {
        str(path.relative_to(root))
        for top in ("app", "modelkiln", "worker")
        for path in (root / top).rglob("*.*")
        if path.suffix != ".pyc"
    }
    assert sources <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
