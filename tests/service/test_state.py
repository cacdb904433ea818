"""Models with state, through the manual's examples, the page and a simulated GPU."""

import json
import subprocess
import sys

import keras
import numpy as np
import onnxruntime
import pytest

from tests.conversion.hub_folders import WORDS, tokenizer
from tests.service.browser import choose, chromium, downloaded, expect_a_match, visit
from tests.service.harness import MODELKILN
from tests.service.manual import examples_in, run_example
from tests.support import assert_close
from tests.sweep_huggingface.generation import generated_by_the_library
from tests.sweep_huggingface.tiny import tiny_model


@pytest.fixture
def forecaster(tmp_path):
    keras.utils.set_random_seed(0)
    steps = keras.Input((3, 4), batch_size=1, name="x")
    model = keras.Model(steps, keras.layers.LSTM(2, stateful=True, name="lstm")(steps))
    model.save(tmp_path / "forecaster.keras")
    return model


def test_the_streaming_loop_gives_what_keras_does(service, forecaster, tmp_path):
    command, loop = examples_in("state")[:2]
    run_example(*command, service, tmp_path)
    printed = np.float32([json.loads(line) for line in run_example(*loop, service, tmp_path).splitlines()])
    assert_close(printed, [forecaster(np.ones((1, 3, 4), np.float32)).numpy() for _ in range(5)])


def test_the_generation_loop_gives_what_generate_does(service, tmp_path):
    model = tiny_model("LlamaForCausalLM", vocab_size=len(WORDS), num_hidden_layers=1)
    model.save_pretrained(tmp_path / "writer")
    tokenizer().save_pretrained(tmp_path / "writer")
    prompt = dict(tokenizer()("The kiln is", return_tensors="np", return_token_type_ids=False))
    tokens = np.hstack([prompt["input_ids"], generated_by_the_library(model, prompt, 32)[0]])

    command, loop = examples_in("state")[2:]
    run_example(*command, service, tmp_path)
    assert run_example(*loop, service, tmp_path).strip() == tokenizer().decode(tokens[0])


def test_the_snippet_on_the_page_feeds_the_state_back(service, find_program, forecaster, tmp_path):
    with chromium(find_program) as browser, visit(browser, service) as page:
        choose(page, "Choose files", tmp_path / "forecaster.keras")
        expect_a_match(page)
        for name in ("model.onnx", "validation.npz", "initial_state.npz"):
            downloaded(page, name, tmp_path)
        snippet = page.get_by_label("Run this model", exact=True).inner_text()

    saving = "\nnp.save('last.npy', *results.values())"
    subprocess.run([sys.executable, "-c", snippet + saving], cwd=tmp_path, check=True)
    trials = np.load(tmp_path / "validation.npz")
    _, second = (forecaster(trials[f"{call}/in/x"]).numpy() for call in ("s0", "s0.1"))
    assert_close(np.load(tmp_path / "last.npy"), second)


def test_an_engine_is_checked_on_sequences_and_one_file_comes_with_its_first_state(forecaster, simulated_gpu, tmp_path):
    command = [
        MODELKILN,
        "convert",
        "forecaster.keras",
        "-o",
        "out/a.onnx",
        "--options",
        '{"tensorrt": true}',
        "--json",
    ]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))["report"]

    validation = report["engine"]["validation"]
    assert (validation["verdict"], validation["longest_sequence"]) == ("passed", 32)
    assert (report["triton"]["artifact"], report["triton"]["implicit_state"]) == ("model.plan", True)
    x, first = np.ones((1, 3, 4), np.float32), np.load(tmp_path / "out/initial_state.npz")
    session = onnxruntime.InferenceSession(tmp_path / "out/a.onnx")
    assert_close(session.run(None, {"x": x, **first})[0], forecaster(x).numpy())


def test_replacing_what_may_be_another_models_first_state_gets_a_warning(forecaster, tmp_path):
    (tmp_path / "other.onnx").touch()
    np.savez(tmp_path / "initial_state.npz", memory=np.ones(3))
    command = [MODELKILN, "convert", "forecaster.keras", "-o", "a.onnx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "initial_state.npz is replaced. If it belonged to other.onnx" in result.stderr
