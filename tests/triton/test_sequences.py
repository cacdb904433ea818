"""Models with state in a real Triton server, which keeps that state for each sequence."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.conversion.toy_state import GROWING, PAIR, TWO_PIECES, converted_toy, history, two_pieces, warm_up
from tests.support import assert_close, convert, noise
from tests.sweep_huggingface.architectures import DECODERS
from tests.sweep_huggingface.generation import generated_by_the_library
from tests.sweep_huggingface.tiny import tiny_model, token_ids
from tests.triton.conftest import PACKAGES, SERVER


@pytest.fixture(scope="module")
def backends(tmp_path_factory, program, find_program):
    folder, here = tmp_path_factory.mktemp("backends"), Path(__file__).parent
    (folder / "onnxruntime").mkdir()
    python = Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME"))
    building = [find_program("cc"), "-shared", "-fPIC", "-o", folder / "onnxruntime/libtriton_onnxruntime.so"]
    subprocess.run([*building, here / "native_backend.c", python], check=True)
    (library,) = (SERVER.parents[1] / "nvidia_pytriton.libs").glob("libtritonserver*")
    path = os.pathsep.join([str(here), PACKAGES[1]])
    # Python's extension modules find its symbols only if it is loaded first.
    return folder, [f"LD_PRELOAD={python}", f"TRITON_LIBRARY={library}", f"PYTHONPATH={path}"]


def test_each_sequence_begins_with_the_saved_state_and_keeps_its_own(tmp_path, monkeypatch, triton):
    converted = converted_toy(tmp_path, monkeypatch, two_pieces, PAIR, TWO_PIECES.format("new_a", "new_b")).passed()
    config = triton.load(converted.output / "triton.zip")
    assert ([each.name for each in (*config.input, *config.output)], config.max_batch_size) == (["x", "y"], 64)
    assert converted.report.triton.implicit_state

    states = {1: PAIR, 2: PAIR}
    for number, x in enumerate(noise(10, 1, 4)):
        sequence = 1 + number % 2
        answer = triton.infer({"x": x}, sequence_id=sequence, sequence_start=number < 2, sequence_end=number > 7)
        y, *states[sequence] = two_pieces(x, *states[sequence])
        assert_close(answer.as_numpy("y"), y)


def test_a_scalar_counter_is_kept(tmp_path, monkeypatch, triton):
    converted = converted_toy(tmp_path, monkeypatch, *warm_up(2)).passed()
    assert triton.load(converted.output / "triton.zip").max_batch_size == 0  # Rows would share the counter.

    x = noise(1, 4)
    for number, sign in enumerate((1, 1, -1, -1)):
        answer = triton.infer({"x": x}, sequence_id=7, sequence_start=not number, sequence_end=number == 3)
        assert_close(answer.as_numpy("y"), sign * x)


def test_state_whose_first_value_triton_cannot_give_is_left_to_the_client(tmp_path, monkeypatch, triton):
    converted = converted_toy(tmp_path, monkeypatch, history, [noise(1, 0)], GROWING).passed()
    config = triton.load(converted.output / "triton.zip")

    assert [each.name for each in config.input] == ["x", "past"]
    assert not (config.HasField("sequence_batching") or converted.report.triton.implicit_state)
    assert "The client sends the state" in converted.said


def test_a_language_model_generates_what_its_library_does(tmp_path, triton):
    model = tiny_model("Gemma2ForCausalLM", **DECODERS["Gemma2ForCausalLM"], attn_implementation="eager")
    model.save_pretrained(tmp_path / "folder")
    triton.load(convert(tmp_path / "folder").passed().output / "triton.zip")

    feed = token_ids(1, 3)
    tokens, scores = generated_by_the_library(model, feed, 12)
    for number in range(12):
        answer = triton.infer(feed, sequence_id=1, sequence_start=not number, sequence_end=number == 11)
        assert_close(answer.as_numpy("logits")[:, -1], scores[:, number])
        feed = {"input_ids": tokens[:, number, None], "attention_mask": np.ones((1, 4 + number), np.int64)}
