import json
import subprocess
import sys
import zipfile
from pathlib import Path

import tf_keras

from tests import onnx_models
from tests.service.harness import MODELKILN


def modelkiln(*arguments, cwd):
    return subprocess.run([MODELKILN, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_the_same_request_gives_the_same_bytes(tmp_path):
    layers = tf_keras.layers
    image = tf_keras.Input((8, 8, 3))
    branches = [layers.Conv2D(4, size, padding="same", activation="relu")(image) for size in (1, 3, 5)]
    rows = layers.Reshape((8, 96))(layers.BatchNormalization()(layers.Concatenate()(branches)))
    tf_keras.Model(image, layers.Bidirectional(layers.SimpleRNN(3))(rows)).save(tmp_path / "model.h5")

    for folder, run in (("first", 1), ("second", 2)):
        options = json.dumps({"labels": {"run": run}})
        result = modelkiln("convert", "model.h5", "-o", folder, "--options", options, cwd=tmp_path)
        assert (result.returncode, result.stdout) == (0, f"{folder}/model.onnx: validation passed\n"), result.stderr

    assert (tmp_path / "first/model.onnx").read_bytes() == (tmp_path / "second/model.onnx").read_bytes()


def test_a_model_that_was_not_shown_right_never_gets_the_usual_name(tmp_path):
    noisy = onnx_models.parse("g (float[N, 3] x) => (float[N, 3] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    (tmp_path / "noisy.onnx").write_bytes(noisy.SerializeToString())

    result = modelkiln("convert", "noisy.onnx", "-o", "out", cwd=tmp_path)

    assert result.returncode == 1
    assert "validation_failed" in result.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.onnx")] == ["model.unverified.onnx"]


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
        str(path.relative_to(root)) for top in ("app", "modelkiln", "worker") for path in (root / top).rglob("*.py")
    }
    assert sources <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
