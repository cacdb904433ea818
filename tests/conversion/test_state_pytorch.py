"""PyTorch models that change buffers or attributes. The expected results come from the modules as Python runs them."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from modelkiln.contract.steps import INITIAL_STATE
from modelkiln.conversion import pipeline
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.pytorch.eager import source as eager_source
from modelkiln.conversion.sources.pytorch.state import explicit
from tests.support import assert_close, convert, noise
from tests.sweep_pytorch.case import registry_built_once

ROW = (1, 4)


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(
        pipeline, "hosted_source", lambda found, context, _: contextlib.nullcontext(load_source(found, context))
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    with registry_built_once():
        yield


def converted(kind, module, folder, shape=ROW, inputs=None, dynamic_shapes=None, **options):
    """The module is left with the state that is saved. `inputs` is for the kinds whose files hold no shapes."""
    example, path = (torch.ones(shape),), folder / ("model.pt2" if kind in ("export", "lowered") else "model.pt")
    module.eval()
    if kind in ("script", "code"):
        options["inputs"] = inputs or f"x{list(shape)}".replace(" ", "")
    with torch.no_grad():
        if kind == "code":
            torch.save(module, path)
            options["code"] = True
        elif kind == "script":
            torch.jit.script(module).save(path)
        elif kind == "trace":
            torch.jit.trace(module, example, check_trace=False).save(path)
        else:
            program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
            torch.export.save(program.run_decompositions() if kind == "lowered" else program, path)
    return convert(path, **options)


def assert_same_stream(result, module, shapes=(ROW,) * 12, tolerance=1e-5):
    feeds = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    for x, outputs in zip(feeds, result.stream([{"x": x} for x in feeds]), strict=True):
        with torch.no_grad():
            assert_close(*outputs.values(), module(torch.tensor(x)), tolerance)


def state_shapes(result):
    shapes = {spec.name: spec.shape for spec in result.report.inputs}
    return {pair.input.removeprefix("state."): shapes[pair.input] for pair in result.report.state}


class Buffered(nn.Module):
    def __init__(self, **buffers):
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)


class Causal(Buffered):
    def __init__(self):
        super().__init__(cache=torch.randn(1, 2, 2), calls=torch.tensor(0))
        self.conv = nn.Conv1d(2, 2, 3)

    def forward(self, x):
        self.calls += 1
        x = torch.cat([self.cache, x], 2)
        self.cache.copy_(x[:, :, -2:])
        return self.conv(x)


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Causal(), nn.BatchNorm1d(2), Causal())

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("kind", ["script", "trace", "export", "code"])
def test_buffers_start_as_they_were_saved_and_a_counter_that_nothing_reads_is_left_out(tmp_path, kind):
    result = converted(kind, module := TwoLayers(), tmp_path, (1, 2, 5), dynamic_batch=False).passed()

    assert state_shapes(result) == {"layers.0.cache": [1, 2, 2], "layers.2.cache": [1, 2, 2]}
    assert_close(np.load(result.output / INITIAL_STATE)["state.layers.2.cache"], module.layers[2].cache)
    assert_same_stream(result, module, [(1, 2, 5)] * 4)


class Average(Buffered):
    def __init__(self):
        super().__init__(steps=torch.tensor(0))
        self.register_buffer("mean", torch.randn(4), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            self.mean.mul_(0.9).add_(x.mean(0), alpha=0.1)
            self.steps += 1
        return x - self.mean / (1 - 0.9**self.steps)


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_statistic_has_no_rows_while_the_batch_is_free(tmp_path, kind):
    free = ({0: torch.export.Dim("batch")},)
    result = converted(kind, module := Average(), tmp_path, (2, 4), "x[batch,4]", free).passed()
    assert state_shapes(result) == {"mean": [4], "steps": []}
    assert_same_stream(result, module, [(3, 4), (1, 4), (5, 4)])


class DelayLine(Buffered):
    def __init__(self):
        super().__init__(first=torch.zeros(ROW), second=torch.zeros(ROW), third=torch.zeros(ROW))

    def forward(self, x):
        oldest = self.third.clone()
        self.third.copy_(self.second)
        self.second.copy_(self.first)
        self.first.copy_(x)
        return oldest


@pytest.mark.parametrize("kind", ["trace", "lowered", "code"])
def test_what_reaches_an_output_only_through_other_state_is_state(tmp_path, kind):
    result = converted(kind, module := DelayLine(), tmp_path).passed()
    assert state_shapes(result).keys() == {"first", "second", "third"}
    assert_same_stream(result, module)


@pytest.mark.parametrize("kind", ["lowered", "code"])
def test_state_that_the_analysis_overlooks_fails_the_check(tmp_path, monkeypatch, kind):
    find, find_by_running = explicit.find_state, eager_source.find_state
    monkeypatch.setattr(explicit, "find_state", lambda *given: [x for x in find(*given) if x.name == "third"])
    monkeypatch.setattr(eager_source, "find_state", lambda *given: (find_by_running(*given)[0][-1:], []))
    result = converted(kind, DelayLine(), tmp_path, dynamic_batch=False)
    assert result.error.code in ("validation_failed", "unsupported_op")


class Recurrent(Buffered):
    def __init__(self):
        super().__init__(hidden=torch.randn(1, 1, 3))
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, x):
        steps, hidden = self.gru(x, self.hidden)
        self.hidden[:] = hidden
        return steps


@pytest.mark.parametrize("kind", ["trace", "code"])
def test_a_recurrent_layers_state_has_its_batch_second(tmp_path, kind):
    result = converted(kind, module := Recurrent(), tmp_path, (1, 2, 4), "x[batch,2,4]").passed()
    assert state_shapes(result) == {"hidden": [1, "batch", 3]}
    module.hidden = module.hidden.repeat(1, 3, 1)
    assert_same_stream(result, module, [(3, 2, 4)] * 4)


class FromNone(nn.Module):
    both: tuple[Tensor, Tensor] | None

    def __init__(self):
        super().__init__()
        self.lstm, self.both = nn.LSTM(4, 3, 2, batch_first=True), None

    def forward(self, x):
        steps, both = self.lstm(x, self.both)
        self.both = both
        return steps


@pytest.mark.parametrize("kind", ["script", "code"])
def test_none_becomes_zeros_where_a_run_shows_them_to_be_the_same(tmp_path, kind):
    result = converted(kind, module := FromNone(), tmp_path, inputs="x[batch,2,4]").passed()
    assert state_shapes(result) == {"both.0": [2, "batch", 3], "both.1": [2, "batch", 3]}
    assert "both.0 as float32 [2, 1, 3]" in result.said
    assert_same_stream(result, module, [(3, 2, 4)] * 4)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.empty(0)

    def forward(self, x):
        self.keys = torch.cat([self.keys, x], 1)
        return (x @ self.keys.transpose(1, 2)).softmax(-1) @ self.keys


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.zeros(1, 0, 4)

    def forward(self, x):
        self.keys = torch.cat([self.keys, x], 1)[:, -5:]
        return self.keys.mean(1)


@pytest.mark.parametrize("kind", ["script", "code"])
@pytest.mark.parametrize(("make", "batch"), [(Attending, "batch"), (Window, 1)])
def test_a_history_grows_from_nothing(tmp_path, kind, make, batch):
    result = converted(kind, module := make(), tmp_path, inputs=f"x[{batch},time,4]").passed()
    assert state_shapes(result) == {"keys": [batch, "state_keys_dim1", 4]}
    assert_same_stream(result, module, [(1, length, 4) for length in (2, 1, 1, 7, 3)])


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.hidden = nn.Linear(4, 4), torch.randn(ROW)

    def forward(self, x):
        for step in range(x.size(1)):
            self.hidden = (self.linear(self.hidden) + x[:, step]).tanh()
        return self.hidden


@pytest.mark.parametrize("batch", ["batch", 3])
def test_one_row_that_broadcasts_starts_every_stream(tmp_path, batch):
    result = converted("script", module := Stepping(), tmp_path, inputs=f"x[{batch},time,4]").passed()
    assert state_shapes(result) == {"hidden": [batch, 4]}
    assert_same_stream(result, module, [(3, 2, 4), (3, 5, 4), (3, 1, 4)])


class FirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_first, self.level = True, torch.zeros(1)

    def forward(self, x):
        if self.is_first:
            self.level, self.is_first = x, False
        self.level = 0.9 * self.level + 0.1 * x
        return self.level


class Ring(Buffered):
    def __init__(self):
        super().__init__(rows=torch.randn(5, 4))
        self.place = 0

    def forward(self, x):
        self.rows[self.place] = x[0]
        self.place = (self.place + 1) % 5
        return self.rows.mean(0, keepdim=True)


class Periodic(Buffered):
    def __init__(self):
        super().__init__(total=torch.zeros(ROW))
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        if self.steps < 3:
            return x
        if self.steps > 5:
            self.steps = 0
            self.total.zero_()
        self.total += x
        return self.total


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.waiting = [torch.randn(ROW), torch.randn(ROW)]

    def forward(self, x):
        self.waiting.append(x)
        return torch.stack(self.waiting).sum(0) * self.waiting.pop(0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = torch.randn(ROW), torch.zeros(ROW, dtype=torch.int32)

    def forward(self, x):
        total, rounded = self.pair
        result = total * rounded
        total.data.add_(x)
        rounded.copy_(x * 3)
        return result


@pytest.mark.parametrize("kind", ["script", "code"])
@pytest.mark.parametrize(
    ("make", "names"),
    [
        (FirstCall, {"is_first", "level"}),
        (Ring, {"rows", "place"}),
        (Periodic, {"steps", "total"}),
        (Queue, {"waiting.0", "waiting.1"}),
        (Pair, {"pair.0", "pair.1"}),
    ],
)
def test_flags_counters_tuples_and_lists_are_state(tmp_path, kind, make, names):
    result = converted(kind, module := make(), tmp_path).passed()
    assert state_shapes(result).keys() == names
    assert_same_stream(result, module)


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.seconds = 0.0

    def forward(self, x):
        self.seconds += 0.125
        return x * self.seconds


def test_a_python_float_is_kept_in_float32_with_a_warning(tmp_path):
    result = converted("script", module := Clock(), tmp_path).passed()
    assert "seconds in float64" in " ".join(result.report.warnings)
    assert_same_stream(result, module)


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.randn(ROW)

    def forward(self, x):
        return self.total.add_(x) * 2


def test_a_trace_keeps_a_plain_attribute_as_a_constant_that_it_writes(tmp_path):
    assert_same_stream(converted("trace", module := Unregistered(), tmp_path).passed(), module)


class Quantised(Buffered):
    def __init__(self):
        super().__init__(hidden=torch.randn(1, 8))
        self.linear = nn.Linear(12, 8)

    def forward(self, x):
        return self.hidden.copy_(self.linear(torch.cat([x, self.hidden], 1)).tanh()) * 2


def test_a_quantised_model_is_proved_by_a_copy_with_state_of_its_own(tmp_path):
    module = torch.ao.quantization.quantize_dynamic(Quantised().eval(), {nn.Linear})
    assert_same_stream(converted("script", module, tmp_path).passed(), module, tolerance=0.05)


def test_the_first_state_comes_from_the_chosen_weights(tmp_path):
    torch.jit.script(Causal().eval()).save(tmp_path / "model.pt")
    torch.save((newer := Causal().eval()).state_dict(), tmp_path / "newer.pth")
    result = convert(tmp_path, inputs="x[1,2,5]", weights="newer.pth").passed()
    assert_same_stream(result, newer, [(1, 2, 5)] * 3)


class StartsFromItsInput(nn.Module):
    level: Tensor | None

    def __init__(self):
        super().__init__()
        self.level = None

    def forward(self, x):
        level = self.level
        level = x if level is None else 0.9 * level + 0.1 * x
        self.level = level
        return level


class Forgetting(StartsFromItsInput):
    def forward(self, x):
        level = self.level
        level = x if level is None else level + x
        self.level = level
        if x.sum() > 1e9:
            self.level = None
        return level


class Appending(nn.Module):
    level: list[Tensor]

    def __init__(self):
        super().__init__()
        self.level = []

    def forward(self, x):
        self.level.append(x)
        return torch.stack(self.level).mean(0)


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = {"sum": torch.zeros(ROW)}

    def forward(self, x):
        self.level["sum"] = self.level["sum"] + x
        return self.level["sum"]


class Viewed(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.zeros(2, 4)
        self.top = self.level[:1]

    def forward(self, x):
        result = self.top + x
        self.level.copy_(x)
        return result


class Complex(Buffered):
    def __init__(self):
        super().__init__(level=torch.zeros(ROW, dtype=torch.complex64))

    def forward(self, x):
        return self.level.add_(x).abs()


@pytest.mark.parametrize("kind", ["script", "code"])
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (StartsFromItsInput, "starts as None"),
        (Forgetting, "None after a call"),
        (Appending, "length may change"),
        (Keyed, "holds a dict"),
        (Viewed, "share memory"),
        (Complex, "complex64"),
    ],
)
def test_state_that_cannot_be_exact_is_refused_by_name(tmp_path, kind, make, why):
    result = converted(kind, make(), tmp_path).failed("unsupported_op", "keeps state", why)
    assert "level" in result.error.details["state"]


def test_a_trace_of_spectral_norm_in_training_is_refused_by_name(tmp_path):
    torch.jit.trace(nn.utils.spectral_norm(nn.Linear(4, 4)), torch.ones(ROW), check_trace=False).save(tmp_path / "m.pt")
    convert(tmp_path / "m.pt").failed("unsupported_op", "weight_v", "eval()")


class Seldom(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud = torch.zeros(ROW)

    def forward(self, x):
        if x.max() > 50:
            self.loud = torch.cat([self.loud, x])
        return x + self.loud.mean(0)


def test_a_history_that_ordinary_inputs_leave_alone_still_grows_or_gets_a_warning(tmp_path):
    assert "may change loud" in converted("code", Seldom(), tmp_path).passed().report.warnings[0]
    result, feeds = converted("script", module := Seldom(), tmp_path).passed(), [noise(*ROW) + 60] * 3
    for x, outputs in zip(feeds, result.stream([{"x": x} for x in feeds]), strict=True):
        assert_close(outputs["output"], module(torch.tensor(x)))
