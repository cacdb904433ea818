"""Odd files get a true answer: what is valid converts, and what passes a limit is refused by name."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import h5py
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from modelkiln.contract.steps import StepLimits
from tests import onnx_models
from tests.support import assert_close, convert, noise

X = noise(2, 3)


@pytest.fixture
def upload(tmp_path):
    def write(**files):
        (folder := tmp_path / "upload").mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name.replace("_", ".")).write_bytes(content)
        return folder

    return write


def zipped(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def tarred(name, content):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo(name)).size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def one_node(operator="Relu", shape=(2, 3), name="x", outputs=1, **settings):
    ends = [
        helper.make_tensor_value_info(each, TensorProto.FLOAT, shape)
        for each in (name, *(f"y{n}" for n in range(outputs)))
    ]
    nodes = [helper.make_node(operator, [name], [end.name], **settings) for end in ends[1:]]
    imports = [helper.make_opsetid("", 17)]
    return helper.make_model(helper.make_graph(nodes, "g", ends[:1], ends[1:]), ir_version=8, opset_imports=imports)


def test_names_and_comments_in_another_encoding_convert(upload):
    model = onnx_models.parse(
        "g (float[N, 3] xQQ) => (float[N, 3] yQQ) { [nQQ] aQQ = Neg(xQQ) aQZ = Abs(aQQ) yQQ = Mul(aQQ, aQZ) }"
    )
    model.doc_string = model.producer_name = model.graph.doc_string = model.graph.node[0].doc_string = "QQ"
    helper.set_model_props(model, {"QQ": "QZ"})
    content = model.SerializeToString().replace(b"QQ", b"\xe9\xff").replace(b"QZ", b"\xe9\xfe")
    result = convert(upload(m_onnx=content)).passed()
    assert_close(result.only_output(X), -X * abs(X))
    assert result.names("inputs") == ["x\\xe9\\xff"]


def test_a_member_whose_name_is_in_another_encoding_converts(upload):
    assert_close(
        convert(upload(m_tgz=tarred("mod\udce8le.onnx", onnx_models.doubling()))).passed().only_output(X), 2 * X
    )


@pytest.mark.parametrize("shape", [(1, 2**40), (2**62, 2**62), (2**20, 2**20, 2**20, 2**20), (1,) * 70])
def test_an_absurd_shape_is_refused(upload, shape):
    convert(upload(m_onnx=one_node(shape=shape).SerializeToString())).failed("limit_exceeded", "may have at most")


def test_an_absurd_shape_in_the_options_is_refused(upload):
    model = one_node(shape=("a", "b", "c")).SerializeToString()
    convert(upload(m_onnx=model), inputs=f"x[1,{2**31 - 1},{2**31 - 1}]").failed("limit_exceeded", "may have at most")


def keras_nested(levels):
    layer = '{"class_name": "Sequential", "config": {"name": "s", "layers": [%s]}}'
    text = '{"class_name": "InputLayer", "config": {"batch_input_shape": [null, 3], "name": "x"}}'
    for _ in range(levels):
        text = layer % text
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.attrs.update(model_config=text, keras_version="2.15.0")
        file.create_group("model_weights").attrs["layer_names"] = []
    return {"m_h5": stream.getvalue()}


def branches_nested(levels):
    text = "y0 = Relu(x)"
    for level in range(1, levels):
        branches = f"then_branch = t{level} () => (float[3] y{level - 1}) {{ {text} }}, "
        text = (
            f"y{level} = If <{branches} else_branch = e{level} () => (float[3] z{level}) {{ z{level} = Neg(x) }}> (c)"
        )
    return onnx_models.parse(f"g (float[3] x, bool c) => (float[3] y{levels - 1}) {{ {text} }}").SerializeToString()


@pytest.mark.parametrize(
    "files",
    [
        keras_nested(400),
        {
            "config_json": b'{"architectures": ["BertModel"], "x": ' + b"[" * 9000 + b"]" * 9000 + b"}",
            "model_safetensors": b'\x0a\0\0\0\0\0\0\0{"a": 1}  ',
        },
        {
            "m_pbtxt": b'node { name: "x" op: "Placeholder" '
            + b'attr { key: "a" value { func { ' * 2000
            + b"}}}" * 2000
            + b"}"
        },
    ],
    ids=["keras", "folder", "text-graph"],
)
def test_deep_nesting_is_refused(upload, files):
    error = convert(upload(**files)).error
    assert error.code in ("limit_exceeded", "corrupt_model"), error


def test_branches_within_branches_convert(upload):
    assert_close(convert(upload(m_onnx=branches_nested(25))).passed().only_output(X[0], np.array(True)), X[0].clip(0))


def test_branches_deeper_than_a_protocol_buffer_goes_are_refused(upload):
    model = onnx.ModelProto(ir_version=8)
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    convert(upload(m_onnx=model.SerializeToString())).failed("limit_exceeded", "nested too deeply")


def test_a_weight_without_a_type_is_named_as_a_fault_of_the_file(upload):
    model = one_node()
    model.graph.initializer.add(name="w", dims=[2], raw_data=bytes(8))
    model.graph.node[0].op_type = "Add"
    model.graph.node[0].input[1:] = ["w"]
    convert(upload(m_onnx=model.SerializeToString())).failed("corrupt_model", "not a valid ONNX model", "data_type")


def test_a_path_in_an_archive_may_be_deep_up_to_the_limit(upload):
    convert(upload(m_zip=zipped(**{"a/" * 99 + "m.onnx": onnx_models.doubling()}))).passed()
    too_deep = zipped(**{"a/" * 1000 + "m.onnx": onnx_models.doubling()})
    convert(upload(m_zip=too_deep)).failed("limit_exceeded", "100 parts")


def spoilt(content, at):
    return content[:at] + bytes(255 - byte for byte in content[at : at + 8]) + content[at + 8 :]


@pytest.mark.parametrize(
    "broken",
    [
        spoilt(zipped(**{"other.onnx": onnx_models.doubling(7), "notes": noise(900).tobytes()}), 400),
        zipped(notes="x")[:-9],
        tarred("other.onnx", noise(9000).tobytes())[:9000],
        gzip.compress(noise(9000).tobytes())[:9000],
        spoilt(bz2.compress(noise(9000).tobytes()), 5000),
        b"7z\xbc\xaf\x27\x1c\0\4",
    ],
    ids=["bad-member", "cut-zip", "cut-tar", "cut-gz", "bad-bz2", "7z"],
)
def test_a_broken_archive_beside_a_good_model_is_skipped_and_named(upload, broken):
    error = convert(upload(old_archive=broken)).error
    assert (error.code in ("corrupt_model", "unrecognized_model"), "old.archive" in error.message) == (True, True)
    result = convert(upload(m_onnx=onnx_models.doubling())).passed()
    assert_close(result.only_output(X), 2 * X)
    assert [("old.archive" in each, "skipped" in each) for each in result.report.warnings] == [(True, True)]


@pytest.mark.parametrize("module", [gzip, lzma, bz2])
def test_a_compressed_model_opens_and_its_size_is_bounded(upload, module):
    ending = {gzip: "gz", lzma: "xz", bz2: "bz2"}[module]
    result = convert(upload(**{f"m_onnx_{ending}": module.compress(onnx_models.doubling())})).passed()
    assert_close(result.only_output(X), 2 * X)
    assert list(result.report.provenance.sources) == ["m.onnx"]
    folder = upload(**{f"m_onnx_{ending}": module.compress(b"a" * 2**22)})
    convert(folder, limits=StepLimits(max_unpacked_bytes=2**21)).failed("limit_exceeded", "Unpacked")


@pytest.mark.parametrize(("content", "name"), [(b"7z\xbc\xaf\x27\x1c\0\4", "7z"), (b"Rar!\x1a\x07\x01\0", "RAR")])
def test_archives_of_other_kinds_are_refused_by_name(upload, content, name):
    convert(upload(model_bin=content)).failed("unrecognized_model", f"a {name} archive", ".zip")


@pytest.mark.parametrize(
    ("model", "code"),
    [
        (one_node("Q" * 2**22), "unsupported_op"),
        (one_node(name="x" * 2**22), "limit_exceeded"),
        (one_node("Unknown", outputs=1200, domain="d" * 3000), None),
    ],
    ids=["operator", "input", "many"],
)
def test_an_outcome_is_short_whatever_the_names(upload, model, code):
    result = convert(upload(m_onnx=model.SerializeToString()))
    assert result.error.code == code or (not code and result.error.code != "internal_error"), result.error.message
    assert len(result.error.model_dump_json()) < 50_000
    assert len(json.dumps(result.report.model_dump(exclude={"inputs", "outputs"}))) < 200_000


def test_so_many_free_axes_that_no_input_can_be_generated_ask_for_sizes(upload):
    model = one_node(shape=[f"axis{number}" for number in range(25)]).SerializeToString()
    convert(upload(m_onnx=model)).failed("needs_options", "at the usual sizes", "`inputs`")
