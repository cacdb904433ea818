"""What a PyTorch file leaves open: its mode, its state, its weights and its optional arguments."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.recognise.found import File, FoundModel, Kind
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch import torchscript
from modelkiln.conversion.sources.pytorch.edits import training, view_writes
from tests.support import assert_close, convert, noise
from tests.sweep_pytorch.case import registry_built_once
from tests.sweep_pytorch.programs import Residual, Stored, WithDefaults

X = torch.from_numpy(noise(3, 4, 4))
SHAPE = "x[3,4,4]"


@pytest.fixture(autouse=True)
def _one_registry():
    with registry_built_once():
        yield


def save(kind, module, folder, examples=(X,)):
    module, examples = copy.deepcopy(module), copy.deepcopy(examples)  # Tracing runs it.
    if kind in ("export", "lowered"):
        program = torch.export.export(module, examples)
        torch.export.save(program.run_decompositions() if kind == "lowered" else program, folder / "model.pt2")
        return folder / "model.pt2"
    made = torch.jit.script(module) if kind == "script" else torch.jit.trace(module, examples, check_trace=False)
    made.save(folder / "model.pt")
    return folder / "model.pt"


def assert_same(result, module):
    assert_close(result.only_output(noise(3, 4, 4, seed=1)), module(torch.from_numpy(noise(3, 4, 4, seed=1))).detach())


def normalising(kind=nn.BatchNorm1d):
    layer = kind(4, momentum=0.0, track_running_stats=True)
    layer.running_mean.fill_(2)
    return nn.Sequential(layer)


@pytest.mark.parametrize("kind", ["trace", "lowered"])
def test_a_recording_of_training_mode_warns_until_the_option_settles_it(tmp_path, kind):
    module = normalising()
    path = save(kind, module, tmp_path)

    assumed, asked = convert(path).passed(), convert(path, inference_mode=True).passed()
    kept = convert(path, inference_mode=False, dynamic_batch=False).passed()

    (warning,) = assumed.report.warnings
    assert "training" in warning and "`inference_mode`" in warning
    assert asked.report.warnings == kept.report.warnings == []
    assert_same(kept, module)
    assert_same(assumed, module.eval())
    assert_same(asked, module)


def test_a_trace_that_may_have_lost_a_branch_is_not_called_eval_mode(tmp_path):
    module = Stored(lambda module, x: x if module.training else x.softmax(1))
    report = convert(save("trace", module, tmp_path)).passed().report
    assert "if self.training" in report.warnings[0]
    assert "eval mode" not in " ".join(report.decisions)
    assert convert(save("trace", module.eval(), tmp_path)).passed().report.warnings == []


def test_dropout_that_is_kept_makes_the_model_random(tmp_path):
    convert(save("trace", nn.Dropout(), tmp_path), inference_mode=False).failed(
        "validation_failed", "random", "dropout"
    )


class AlwaysTheBatch(nn.BatchNorm1d):
    def forward(self, x):
        return functional.batch_norm(x, self.running_mean, self.running_var, training=True)


def test_a_script_keeps_the_batch_statistics_that_its_code_asks_for(tmp_path):
    module = AlwaysTheBatch(4).eval()
    result = convert(save("script", module, tmp_path), inputs=SHAPE).passed()
    assert "`inference_mode`" in result.report.warnings[0]
    assert_same(result, module)


@pytest.mark.parametrize(
    ("kind", "layer"), [("trace", nn.BatchNorm1d), ("trace", nn.InstanceNorm1d), ("lowered", nn.BatchNorm1d)]
)
def test_a_normalisation_that_the_edit_overlooks_fails_the_check(tmp_path, monkeypatch, kind, layer):
    monkeypatch.setattr(training, "training_calls", lambda _flow: [])
    convert(save(kind, normalising(layer), tmp_path), dynamic_batch=False).failed("validation_failed")


def test_lowered_dropout_that_is_bypassed_with_a_scale_fails_the_check(tmp_path, monkeypatch):
    path = save("lowered", Stored(lambda _, x: functional.dropout1d(x * 3)), tmp_path)
    find = training.lowered_dropouts

    def reaching_too_far(flow):
        return [type(each)(each.function, each.mask, each.source.args[0], each.result) for each in find(flow)]

    monkeypatch.setattr(training, "lowered_dropouts", reaching_too_far)
    convert(path, dynamic_batch=False).failed("validation_failed")


class Doubling(nn.Module):
    def forward(self, x):
        return x if self.training else x * 2


def test_a_scripts_flag_that_the_edit_gets_wrong_fails_the_check(tmp_path, monkeypatch):
    path = save("script", Doubling(), tmp_path)
    assert convert(path, inputs=SHAPE).passed().report.warnings == []
    assert_same(convert(path, inputs=SHAPE, inference_mode=False).passed(), Doubling())
    monkeypatch.setattr(torchscript, "fold_attributes", lambda module, **_: training.fold_attributes(module, True))
    convert(path, inputs=SHAPE).failed("validation_failed")


def _average(module, x):
    return x - module.scratch.lerp_(x.mean((0, 1)), 0.1)


def _remember_through_a_view(module, x):
    result = x + module.scratch
    module.scratch[1:].copy_(x[0, 0, 1:])
    return result


def _remember_a_marker(module, x):
    module.scratch.view(2, 2).masked_fill_((x == -999).any(), 0)
    return x * module.scratch


def _count_and_use(module, x):
    module.calls += 1
    return x * (module.calls > 1000)


@pytest.mark.parametrize("kind", ["trace", "export", "lowered"])
@pytest.mark.parametrize("step", [_average, _remember_through_a_view, _remember_a_marker, _count_and_use])
def test_a_buffer_that_a_later_call_reads_is_state(tmp_path, kind, step):
    result = convert(save(kind, Stored(step).eval(), tmp_path), dynamic_batch=False).passed()
    assert [pair.input for pair in result.report.state] == [
        "state.calls" if step is _count_and_use else "state.scratch"
    ]


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(1)

    def forward(self, x):
        previous = self.previous
        self.previous = x
        return x + previous


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        if self.steps > 1000:
            x = x * 2
        return x


@pytest.mark.parametrize(("make", "name"), [(Delay, "0.previous"), (WarmUp, "0.steps")])
def test_a_scripts_attributes_are_state_too(tmp_path, make, name):
    result = convert(save("script", nn.Sequential(make()), tmp_path), inputs=SHAPE).passed()
    assert [pair.input for pair in result.report.state] == [f"state.{name}"]


class WritingToAList(nn.Module):
    def forward(self, x):
        y = x * 2
        both = [x, y]
        before = torch.cat(both, 1)
        y.masked_fill_(x == -999, 0)
        return before + torch.cat(both, 1)


def test_a_write_that_cannot_be_followed_is_refused_by_name(tmp_path):
    convert(save("script", WritingToAList(), tmp_path), inputs=SHAPE).failed("unsupported_op", "aten::masked_fill_")
    assert_same(convert(save("export", WritingToAList(), tmp_path)).passed(), WritingToAList())  # As the hint says.


def test_a_write_that_is_put_back_wrongly_fails_the_check(tmp_path, monkeypatch):
    path = save("trace", Stored(lambda _, x: (y := x * 2, y.transpose(1, 2)[:, 0].neg_())[0]).eval(), tmp_path)
    convert(path).passed()
    monkeypatch.setattr(view_writes, "_KEEPS_THE_SHAPE", view_writes._KEEPS_THE_SHAPE | {"transpose"})
    convert(path).failed("validation_failed")


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_other_weights_beside_the_model_are_the_callers_choice(tmp_path, kind):
    (upload := tmp_path / "upload").mkdir()
    own, newer = nn.Linear(4, 2).eval(), nn.Linear(4, 2)
    save(kind, own, upload)
    torch.save({"epoch": 9, "model": nn.DataParallel(newer).state_dict()}, upload / "best.pth")

    suggested = convert(upload).failed("needs_options", "best.pth").error.details["suggested_options"]

    for options, module in zip(suggested, (newer, own), strict=True):
        assert_same(convert(upload, **options).passed(), module)


def test_weights_that_are_the_models_own_need_no_choice_and_those_of_another_are_named(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    save("trace", module := nn.Linear(4, 2).eval(), upload)
    torch.save(module.state_dict(), upload / "same.pth")
    assert convert(upload).passed().report.warnings == []

    torch.save(nn.Linear(4, 2), upload / "pickled.pth")  # Only unrestricted loading would find its weights.
    assert "pickled.pth" in convert(upload).passed().report.warnings[0]
    convert(upload, weights="pickled.pth").failed("invalid_options")


def test_an_optional_argument_is_left_with_a_warning_or_becomes_an_input(tmp_path):
    path, mask = save("script", WithDefaults(), tmp_path), noise(3, 4, 4, seed=2)
    assert "mask=None" in convert(path, inputs=SHAPE).passed().report.warnings[0]
    result = convert(path, inputs=f"{SHAPE},mask[3,4,4]").passed()
    assert_close(result.only_output(X.numpy(), mask), WithDefaults()(X, torch.from_numpy(mask)))


def test_a_trace_at_other_sizes_warns_and_a_script_does_not(tmp_path):
    convert_freely = partial(convert, inputs="x[batch,4,height,width]")
    module, examples = Residual().eval(), (torch.ones(2, 4, 5, 5),)
    assert "recorded at one size" in convert_freely(save("trace", module, tmp_path, examples)).passed().said
    assert convert_freely(save("script", module, tmp_path)).passed().report.warnings == []


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(9, 3)

    def forward(self, ids, starts, extra):
        extra = extra.masked_fill(extra.isnan() | (extra == -999), 0).clamp(max=torch.tensor(7.5))
        return self.bag(ids, starts) + extra


TAGGED = (torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 2, 2]), torch.ones(3, 3))


@pytest.mark.parametrize(("kind", "found"), [("trace", Kind.TORCHSCRIPT), ("export", Kind.TORCH_EXPORT)])
def test_the_original_tells_what_its_graph_shows_about_its_inputs(tmp_path, kind, found):
    model = FoundModel("pytorch", File("model", save(kind, Tagger().eval(), tmp_path, TAGGED), found))
    facts = load_source(model, Context(Options(), StepLimits(), tmp_path, Report())).original.input_facts
    assert {-999, 7.5} <= set(facts.compared) and any(map(math.isnan, facts.compared))
    assert facts.offsets == {"starts": "ids"}
    assert facts.example is None if kind == "trace" else facts.example["starts"].tolist() == [0, 2, 2]


def test_bags_of_any_number_and_size_convert(tmp_path):
    module, free = nn.EmbeddingBag(9, 3).eval(), [{0: torch.export.Dim("ids")}, {0: torch.export.Dim("bags")}]
    torch.export.save(torch.export.export(module, TAGGED[:2], dynamic_shapes=free), tmp_path / "model.pt2")
    result = convert(tmp_path / "model.pt2").passed()
    ids, starts = torch.arange(9), torch.tensor([0, 0, 1, 7, 9, 9])
    assert_close(result.only_output(ids.numpy(), starts.numpy()), module(ids, starts).detach())
