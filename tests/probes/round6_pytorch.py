"""PyTorch models aimed at the types of a script's inputs, at aliases, and at arguments and results once more."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import exported, normal, scripted, seeded, traced


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 3))

    def forward(self, ids, blocked):
        return torch.where(blocked[..., None], 0.0, self.table[ids]).sum(1)


@probe
def script_subscripts_a_table(folder):
    """Negative ids as a subscript, and a condition behind a new axis."""
    feeds = [(torch.randint(-9, 9, (rows, 4)), torch.rand(rows, 4) > 0.5) for rows in (1, 3)]
    return scripted(folder, seeded(Lookup), feeds, "ids[batch,4],blocked[batch,4]")


class Erasing(nn.Module):
    def forward(self, x, holes):
        x = x.clone()
        x[holes] = 0.0
        return x


@probe(warned="dtype")
def script_writes_by_a_mask(folder):
    """A subscript to write at, which runs as row numbers and as a mask."""
    return scripted(folder, seeded(Erasing), [(torch.randn(3, 4), torch.rand(3, 4) > 0.5)], "x[batch,4],holes[batch,4]")


class Sharding(nn.Module):
    def forward(self, user):
        return functional.one_hot((user.flatten() % 5).long(), 5)


@probe(warned="dtype")
def script_takes_a_remainder_first(folder):
    """Ids that are cast only after a remainder."""
    return scripted(folder, seeded(Sharding), [(torch.tensor([[2**31 + 3]]),)], "user[batch,1]")


class Graph(nn.Module):
    def forward(self, nodes, edges):
        source, target = edges[0], edges[1]
        return torch.zeros_like(nodes).index_add(0, target, nodes[source])


@probe
def script_passes_messages(folder):
    """Edges with repeated targets, none at all, and a count of their own."""
    feeds = [(torch.randn(5, 3), torch.randint(5, (2, count))) for count in (9, 1, 0)]
    return scripted(folder, seeded(Graph), feeds, "nodes[count,3],edges[2,links]")


class Swapping(nn.Module):
    def forward(self, boxes):
        boxes = boxes.clone()
        left, right = boxes[:, 0], boxes[:, 2]
        is_flipped = left - right > 700
        kept = left[is_flipped]
        left[is_flipped] = right[is_flipped]
        right[is_flipped] = kept
        return boxes


def _boxes():
    return [(torch.tensor([[900.0, 1, 20, 3], [1, 2, 3, 4]]),), (torch.tensor([[5.0, 1, 2, 3], [2000, 2, 3, 4]]),)]


@probe(refused="does not run")
def trace_swaps_through_views(folder):
    """Masked writes through two views, traced where one row is flipped, which the trace then insists on."""
    return traced(folder, seeded(Swapping), _boxes())


class Nested(nn.Module):
    def forward(self, x):
        return {"b": (x + 1, None, [x + 2, x]), "a": {"z": x + 3, "y": x + 4}}


@probe
def export_returns_nested_results(folder):
    """Results of one shape in nested containers, with None and the input among them."""
    x = torch.randn(2, 3)
    torch.export.save(torch.export.export(Nested(), (x,)), folder / "model.pt2")
    return Upload(folder, [([x], {"b_0": x + 1, "b_2_0": x + 2, "b_2_1": x, "a_z": x + 3, "a_y": x + 4})])


class Taps(nn.Module):
    def forward(self, x) -> tuple[list[Tensor], dict[str, Tensor]]:
        taps = [x]
        named = {"first": taps[0] * 2}
        taps.append(taps[-1] + 1)
        taps[0] = taps[1] * 3
        named["last"] = taps[0] - taps[-1]
        return taps, named


@probe
def script_replaces_a_listed_result(folder):
    """A list that is read, extended and overwritten, beside a dictionary."""
    return scripted(folder, seeded(Taps), normal((2, 3)), "x[batch,3]")


class Stacked(nn.Module):
    def forward(self, pair, unused, x):
        (first, (second, third)) = pair
        return x * first - second / third.exp()


@probe
def trace_takes_nested_tuples(folder):
    """Nested tuples of one shape, before an input that is not used."""
    feeds = [((a, (b, c)), d, e) for a, b, c, d, e in (torch.randn(5, rows, 3) for rows in (2, 4))]
    return traced(folder, seeded(Stacked), feeds)


class Causal(nn.Module):
    def forward(self, query, memory):
        return functional.scaled_dot_product_attention(query, memory, memory, is_causal=True)


@probe
def export_attends_causally_to_another_length(folder):
    """A causal mask that is not square."""
    feeds = [(torch.randn(2, 2, a, 4), torch.randn(2, 2, b, 4)) for a, b in ((3, 5), (6, 2), (1, 7))]
    return exported(folder, seeded(Causal), feeds, [{2: Dim("steps")}, {2: Dim("past")}])


class Calendar(nn.Module):
    def forward(self, seconds):
        days = torch.div(seconds, 86400, rounding_mode="floor")
        return (days + 3) % 7, seconds.abs().clamp(max=2**40 + 1), seconds.maximum(-seconds) ** 1, seconds.cumsum(1)


def _dates():
    return [(torch.tensor([[-1, -86401, 2**53 + 1, 2**40 + 3], [0, 86399, -(2**35) - 1, 2**60 + 7]]),)]


@probe
def export_counts_days_before_the_epoch(folder):
    """Negative and huge integers through a floor, a clamp, a power and a running sum."""
    return exported(folder, seeded(Calendar), _dates())


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3, track_running_stats=False), nn.Dropout(0.5)
        self.always = True

    def forward(self, x):
        return functional.dropout(self.drop(self.norm(x)), 0.2, self.training and self.always)


@probe
def script_keeps_no_running_statistics(folder):
    """Batch norm that uses the batch in eval mode too, and a flag made of two."""
    return scripted(folder, seeded(Layered).train(), normal((4, 3), (9, 3)), "x[batch,3]")
