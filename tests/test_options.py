import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.options import Options

seeded = settings(derandomize=True, database=None, max_examples=200, deadline=None)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (b"", {}),
        (b'\xef\xbb\xbf{"opset": "13"}\r\n', {"opset": 13}),
        ('{"opset": 13}'.encode("utf-16"), {"opset": 13}),
        ('\ufeff{"opset": 13}', {"opset": 13}),
        (b'{"precision": "FP32", "optimize": "false", "opset": null}', {"precision": "fp32", "optimize": False}),
        (b'{"dynamic_batch": "Auto"}', {"dynamic_batch": "auto"}),
        (b'{"dynamic_batch": "true"}', {"dynamic_batch": True}),
        (b'{"tensorrt": "false"}', {"tensorrt": False}),
        (b'{"outputs": "a:0, b"}', {"outputs": ["a:0", "b"]}),
        (b'{"inputs": "x:0[2,-1, 3],y"}', {"inputs": [{"name": "x:0", "shape": [2, None, 3]}, {"name": "y"}]}),
        (
            b'{"inputs": [{"name": "x", "shape": ["batch", "28", null]}]}',
            {"inputs": [{"name": "x", "shape": ["batch", 28, None]}]},
        ),
        (b'{"inputs": {"name": "x"}}', {"inputs": [{"name": "x"}]}),
    ],
)
def test_options_mean_what_they_say(typed, meant):
    assert Options.parse(typed).as_given() == meant
    assert Options.model_validate(meant).as_given() == meant


@pytest.mark.parametrize(
    ("typed", "code", "mention"),
    [
        ('{"Outputs": "y"}', "invalid_options", "'outputs'"),
        ('{"validation": {"atoll": 1}}', "invalid_options", "'atol'"),
        ('{"opset": 9}', "invalid_options", "11"),
        ('{"inputs": "x[0]"}', "invalid_options", "positive size"),
        ('{"validation": {"atol": NaN}}', "invalid_options", "finite"),
        ("[1]", "invalid_options", "options"),
        ("{'opset': 13}", "invalid_options", "double"),
        ('{"triton": {"name": "../up"}}', "invalid_options", "triton.name"),
        ('{"triton": {"version": 0}}', "invalid_options", "triton.version"),
        ('{"triton": {"labels": ["two\\nlines"]}}', "invalid_options", "triton.labels"),
        ('{"precision": "fp8"}', "invalid_options", "fp16"),
        ('{"webhook": "ftp://example.org"}', "invalid_options", "http"),
        ('{"tensorrt": {"profile": []}}', "invalid_options", "options.tensorrt: .* nearest is 'profiles'"),
        ('{"tensorrt": {"profiles": [{"x": {"min": [2], "opt": [1], "max": [3]}}]}}', "invalid_options", "min <= opt"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_by_name(typed, code, mention):
    with pytest.raises(ModelkilnError, match=mention) as refusal:
        Options.parse(typed)
    assert refusal.value.failure.code == code


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "shape", "atol"]), inner),
    max_leaves=6,
)


@seeded
@given(st.dictionaries(st.sampled_from(list(Options.model_fields)), json_values, max_size=2))
def test_any_options_are_refused_or_survive_storage(given_options):
    try:
        options = Options.parse(json.dumps(given_options))
    except ModelkilnError as refusal:
        assert refusal.failure.hint
    else:
        assert Options.parse(json.dumps(options.as_given())) == options


@seeded
@given(st.lists(st.sampled_from(["/", "\\", ".", "..", "a", "C:", "\0", " "])).map("".join))
def test_no_file_name_leaves_its_folder(name):
    try:
        path = relative_path(name)
    except ModelkilnError as refusal:
        assert refusal.failure.code == "invalid_request"
    else:
        assert path.parts and not path.is_absolute() and ".." not in path.parts
