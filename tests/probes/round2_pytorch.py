"""PyTorch models aimed at the repairs of the first round, at precision, and at what scripts can do."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import calls_of, exported, normal, scripted, seeded, traced


class Distance(nn.Module):
    def forward(self, places):
        origin = torch.full_like(places, 51.4778123)
        metres = (places.clamp(max=51.4790001) - origin) * 111_320.123
        return torch.where(places > 51.4780001, metres, 0.1234567891)


def _places():
    return [(51.4778 + torch.rand(rows, 8, dtype=torch.float64) / 500,) for rows in (2, 3)]


@probe
def export_measures_in_doubles(folder):
    """Double constants in a fill, a clamp and a comparison, which matter only near one value."""
    return exported(folder, seeded(Distance), _places())


@probe
def trace_measures_in_doubles(folder):
    """The same as a trace."""
    return traced(folder, seeded(Distance), _places())


class Overriding(nn.Module):
    def forward(self, x) -> dict[str, Tensor]:
        results = {"level": x.mean(1)}
        if bool((x.sum(1) == 1234.5).any()):
            results["level"] = x.amax(1)
        return results


@probe(refused="DictConstruct")
def script_overrides_a_key_in_a_branch(folder):
    """A dictionary that a rare branch writes to."""
    return scripted(folder, seeded(Overriding), [(torch.tensor([[1234.0, 0.5]]),)], "x[batch,2]")


class PerRow(nn.Module):
    def forward(self, scores) -> list[Tensor]:
        return [row[row > 0.5] for row in scores]


@probe(refused="list")
def script_returns_one_result_for_each_row(folder):
    """A list whose length is the batch size."""
    return scripted(folder, seeded(PerRow), normal((2, 6), (3, 6)), "scores[batch,6]")


class Refining(nn.Module):
    def forward(self, x):
        stages = [x * 2]
        stages.append(stages[-1] + 1)
        stages[0].masked_fill_(x == -999, 0.0)
        return stages


@probe(refused="masked_fill_")
def script_writes_to_a_listed_result(folder):
    """A write to an element of a list that is returned."""
    return scripted(folder, seeded(Refining), [(torch.tensor([[-999.0, 1, 2]]),)], "x[batch,3]")


class Head(nn.Linear):
    pass


def _clip(_module: nn.Module, _given: tuple[Tensor], result: Tensor) -> Tensor:
    return result.clamp(max=5e4)


@probe
def script_has_a_late_hook(folder):
    """A forward hook that clips only huge results."""
    module = seeded(Head, 3, 2)
    module.register_forward_hook(_clip)
    return scripted(folder, module, [(torch.randn(8, 3) * 1e6,)], "input[batch,3]")


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, state: tuple[Tensor, Tensor] | None = None):
        steps, (hidden, cell) = self.lstm(x, state)
        return steps, hidden, cell


@probe
def script_takes_an_optional_state(folder):
    """An optional tuple that is asked for."""
    feeds = [(torch.randn(rows, 5, 3), tuple(torch.randn(2, 1, rows, 4))) for rows in (1, 3)]
    return scripted(folder, seeded(Streaming), feeds, "x[batch,5,3],state_0[1,batch,4],state_1[1,batch,4]")


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.linspace(0, 1, x.shape[1])[None, :] / int(x.shape[1]) ** 0.5


@probe(warned="recorded at one size")
def frozen_trace_at_other_sizes(folder):
    """A frozen trace holds no input shape, so nothing shows that a size is being changed."""
    torch.jit.freeze(torch.jit.trace(seeded(Positions), torch.randn(2, 9))).save(folder / "model.pt")
    return Upload(folder, calls_of(Positions(), normal((2, 9), (2, 4))), {"inputs": "x[batch,time]"})


class Rows(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1).softmax(1).reshape_as(x)


@probe(warned="batch")
def frozen_trace_bakes_its_batch(folder):
    """A frozen trace with len(x) as a constant, which runs at other batch sizes and mixes their rows."""
    torch.jit.freeze(torch.jit.trace(seeded(Rows), torch.randn(1, 3, 4))).save(folder / "model.pt")
    return Upload(folder, calls_of(Rows(), normal((1, 3, 4), (4, 3, 4))), {"inputs": "x[batch,3,4]"})


class Rescaling(nn.Module):
    def forward(self, image):
        if image.max() > 1:
            image = image / 255
        return image.mean((2, 3))


@probe
def trace_took_one_branch(folder):
    """A trace of a branch on the data. The file has no sign of the other branch, so the trace is the reference."""
    feeds = [(torch.rand(2, 3, 4, 4) * top,) for top in (1, 255)]
    traced(folder, seeded(Rescaling), feeds)
    return Upload(folder, calls_of(torch.jit.load(folder / "model.pt"), feeds))


class Gate(nn.Module):
    def forward(self, x):
        return torch.cond(x.abs().sum() > 5e3, lambda x: x / x.norm(dim=1, keepdim=True), lambda x: x.tanh(), (x,))


@probe
def export_holds_both_branches(folder):
    """torch.cond on a sum over the whole batch, which ordinary inputs keep below its limit."""
    return exported(folder, seeded(Gate), [(torch.randn(2, 4) * scale,) for scale in (1, 1e4)])


class BatchGate(nn.Module):
    def forward(self, x):
        return torch.where(x.max() > 3000, x / 32768, x)


@probe
def export_mixes_rows_rarely(folder):
    """Rows are independent on ordinary inputs only, and the batch is freed."""
    return exported(folder, seeded(BatchGate), [*normal((1, 4)), (torch.tensor([[4000.0] * 4, [1.0] * 4]),)])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(20, 3, padding_idx=0), nn.LSTM(3, 4)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(ids).transpose(0, 1), lengths, enforce_sorted=False)
        steps, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], padding_value=-9.0, total_length=ids.size(1))
        return steps.transpose(0, 1)


@probe
def trace_pads_to_a_total_length(folder):
    """Packed sequences, traced where all are full."""
    feeds = [(torch.randint(20, (3, 6)), torch.tensor(lengths)) for lengths in ([6, 6, 6], [1, 3, 3])]
    return traced(folder, seeded(Tagger), feeds)


class Robust(nn.Module):
    def forward(self, x):
        return x - x.median(1, keepdim=True).values, x.sort(dim=1, stable=True).indices, x.topk(3).values


@probe
def trace_takes_a_median_of_gaps(folder):
    """A median and a sort where a reading is missing. The code says nothing of NaN, but for its last step."""
    gaps = torch.tensor([[1.0, torch.nan, 3, 3, 0, 2]])
    return traced(folder, seeded(lambda: nn.Sequential(Robust(), _Filled())), [*normal((1, 6)), (gaps,)])


class _Filled(nn.Module):
    def forward(self, results):
        return results[0].nan_to_num(), results[1], results[2].nan_to_num()


class Sampling(nn.Module):
    def forward(self, x, temperature: float = 1.0, mask: Tensor | None = None):
        if mask is not None:
            x = x.masked_fill(~mask, -torch.inf)
        return (x / temperature).softmax(1)


@probe
def script_takes_a_mask_after_a_default(folder):
    """An argument that is asked for, after one that is left at its default."""
    module, x, mask = seeded(Sampling), torch.randn(3, 4), torch.tensor([[True, False, True, True]] * 3)
    torch.jit.script(module).save(folder / "model.pt")
    return Upload(folder, [([x, mask], [module(x, mask=mask)])], {"inputs": "x[batch,4],mask[batch,4]"})


class CrossAttention(nn.Module):
    def forward(self, batch):
        scores = batch["query"] @ batch["memory"].transpose(1, 2)
        return functional.softmax(scores, -1) @ batch["memory"]


@probe
def export_takes_a_dictionary(folder):
    """A dictionary of inputs with two lengths, one of them twice a free size."""
    feeds = [({"query": torch.randn(2, a, 4), "memory": torch.randn(2, b, 4)},) for a, b in ((3, 8), (5, 4))]
    rows = Dim("rows")
    free = [{"query": {0: rows, 1: Dim("steps")}, "memory": {0: rows, 1: 2 * Dim("pairs")}}]
    return exported(folder, seeded(CrossAttention), feeds, free)


class Flags(nn.Module):
    def forward(self, granted, wanted):
        return (granted & wanted) == wanted


@probe(warned="dtype")
def script_tests_bits(folder):
    """Bit sets, which run as bool too."""
    return scripted(
        folder, seeded(Flags), [(torch.tensor([7, 4]), torch.tensor([5, 6]))], "granted[batch],wanted[batch]"
    )
