import collections
import json
import os
import zipfile

import pytest
import torch
from torch import nn

from modelkiln.contract import versions
from tests.support import assert_close, convert, noise


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.5))
        self.head = nn.Linear(4, 5)

    def forward(self, image):
        pooled = self.features(image).mean((2, 3))
        return {"logits": self.head(pooled), "embedding": pooled}


class Encoder(nn.Module):
    """As BERT is written, with the batch taken from Python integers, which an export bakes in."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(12, 16)
        self.layer = nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)

    def forward(self, input_ids, attention_mask):
        batch, length = int(input_ids.shape[0]), int(input_ids.shape[1])
        hidden = self.words(input_ids) + self.places(torch.arange(length).expand(batch, length))
        bias = ((1 - attention_mask.float()) * -1e4).view(batch, 1, 1, length).expand(batch, 4, length, length)
        return self.layer(hidden, bias.reshape(batch * 4, length, length))


def results_of(module, *arrays):
    return torch.utils._pytree.tree_map(
        lambda tensor: tensor.detach().numpy(), module.eval()(*map(torch.from_numpy, arrays))
    )


def save(kind, module, examples, folder):
    if kind == "export":
        torch.export.save(torch.export.export(module, examples), folder / "model.pt2")
        return folder / "model.pt2"
    made = (
        torch.jit.script(module)
        if kind == "script"
        else torch.jit.trace(module, examples, strict=False, check_trace=False)
    )
    torch.jit.save(made, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("kind", ["script", "trace", "export"])
def test_a_module_saved_in_training_mode_converts_in_eval_mode_with_its_own_names(tmp_path, kind):
    module = Classifier()
    path = save(kind, module, (torch.from_numpy(noise(2, 3, 8, 8)),), tmp_path)

    result = convert(path, inputs="image[batch,3,8,8]" if kind == "script" else None).passed()

    assert (result.report.format, result.names("inputs")) == ("pytorch", ["image"])
    assert "eval mode" in result.said
    for name, expected in results_of(module, noise(5, 3, 8, 8)).items():
        assert_close(result.run(noise(5, 3, 8, 8))[name], expected)


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_an_encoder_saved_at_batch_one_works_at_others(tmp_path, kind):
    module, ids = Encoder().eval(), torch.randint(50, (8, 12))
    mask = (torch.arange(12) < torch.arange(4, 12)[:, None]).long()

    result = convert(save(kind, module, (ids[:1], mask[:1]), tmp_path)).passed()

    assert result.report.validation.batch_sizes == [1, 4, 8]
    assert_close(result.only_output(ids.numpy(), mask.numpy()), results_of(module, ids.numpy(), mask.numpy()), 1e-4)


def test_the_free_sizes_of_an_exported_program_stay_free(tmp_path):
    free = {"image": {0: torch.export.Dim("n"), 2: torch.export.Dim("h", min=4)}}
    torch.export.save(
        torch.export.export(Classifier().eval(), (torch.ones(2, 3, 8, 8),), dynamic_shapes=free), tmp_path / "m.pt2"
    )
    assert convert(tmp_path / "m.pt2").passed().report.inputs[0].shape == ["batch", 3, "image_dim2", 8]


def test_a_scripted_module_asks_for_its_shape_and_finds_its_type(tmp_path):
    path = save("script", nn.Sequential(nn.Embedding(9, 4)), (), tmp_path)
    convert(path).failed("needs_options", "shape", "input")
    (spec,) = convert(path, inputs="ids[batch,length]").passed().report.inputs
    assert (spec.name, spec.dtype, spec.shape) == ("ids", "int64", ["batch", "length"])


def test_a_shape_that_the_module_refuses_is_the_callers_to_correct(tmp_path):
    convert(save("script", Classifier(), (), tmp_path), inputs="image[1,1,8,8]").failed("invalid_options", "channels")


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    convert(save("trace", Spectrum(), (torch.eye(3)[None],), tmp_path)).failed("unsupported_op", "linalg_eigvalsh")


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_alone_and_pickled_modules_are_explained_and_never_loaded(tmp_path, zipped):
    module = nn.Linear(2, 2)
    torch.save({"epoch": 3, "model": module.state_dict()}, tmp_path / "best.pth", _use_new_zipfile_serialization=zipped)
    convert(tmp_path / "best.pth").failed("missing_files", "state_dict", "torch.export.save")

    module.trap = Trap(tmp_path / "sprung")
    torch.save(module, tmp_path / "whole.pt", _use_new_zipfile_serialization=zipped)
    convert(tmp_path / "whole.pt").failed("unsafe_model", "torch.jit.trace")
    assert not (tmp_path / "sprung").exists()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    program = torch.export.export(nn.Linear(3, 2), (torch.ones(2, 3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, folder / "model.pt2")
    with zipfile.ZipFile(folder / "model.pt2") as file:
        return {name: file.read(name) for name in file.namelist()}


def repacked(folder, members):
    with zipfile.ZipFile(folder / "model.pt2", "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return folder / "model.pt2"


@pytest.mark.parametrize("place", ["sample inputs", "weight", "size", "operator", "library"])
def test_an_exported_program_that_would_run_code_is_refused_unopened(tmp_path, archive, place):
    torch.save((Trap(tmp_path / "sprung"),), tmp_path / "trap")
    trap, graph, weights = (tmp_path / "trap").read_bytes(), "model/models/model.json", "model/data/weights/"
    code = json.dumps(f"__import__('os').mkdir({str(tmp_path / 'sprung')!r}) or Symbol(")[:-1].encode()
    changes = {
        "sample inputs": {"model/data/sample_inputs/model.pt": trap},
        "weight": {
            f"{weights}weight_0": trap,
            f"{weights}model_weights_config.json": archive[f"{weights}model_weights_config.json"].replace(
                b'"use_pickle": false', b'"use_pickle": true', 1
            ),
        },
        "size": {graph: archive[graph].replace(b'"Symbol(', code)},
        "operator": {graph: archive[graph].replace(b"torch.ops.aten.linear.default", b"torch.os.mkdir")},
        "library": {"model/data/aotinductor/model/code.so": b""},
    }[place]

    convert(repacked(tmp_path, archive | changes)).failed("unsafe_model")

    assert not (tmp_path / "sprung").exists()


def test_guards_in_an_exported_program_are_not_run(tmp_path, archive):
    graph = json.loads(archive["model/models/model.json"])
    graph["guards_code"] = [f"__import__('os').mkdir({str(tmp_path / 'sprung')!r}) is None"]
    convert(repacked(tmp_path, archive | {"model/models/model.json": json.dumps(graph)})).passed()
    assert not (tmp_path / "sprung").exists()


def test_a_librarys_own_output_class_gives_the_outputs_their_names(tmp_path, archive):
    graph = json.loads(archive["model/models/model.json"])
    leaf = {"type": None, "context": None, "children_spec": []}
    described = {"type": "some.library.Output", "context": '["scores"]', "children_spec": [leaf]}
    graph["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = json.dumps([1, described])
    path = repacked(tmp_path, archive | {"model/models/model.json": json.dumps(graph)})
    assert convert(path).passed().names("outputs") == ["scores"]


def test_torchscript_that_writes_files_is_refused(tmp_path):
    class Writer(nn.Module):
        def forward(self, x):
            torch.save(x, "written")
            return x

    convert(save("script", Writer(), (), tmp_path), inputs="x[1,2]").failed("unsafe_model", "writes files")


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "library_versions", collections.OrderedDict)
    convert(save("script", Classifier(), (), tmp_path)).failed("unrecognized_model", "modelkiln[torch]")
    assert "pytorch" not in versions.readable_formats()
