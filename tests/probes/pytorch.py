"""Save a PyTorch module in each format, with calls whose results the eager module computes in eval mode."""

import copy

import torch
from torch.utils import _pytree as pytree

from tests.probes.probe import Upload


def seeded(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments).eval()


def calls_of(module, feeds):
    """A feed is the arguments of one call. Results that are a flat dictionary are matched by name."""
    module, calls = copy.deepcopy(module).eval(), []
    for feed in feeds:
        with torch.no_grad():
            results = module(*copy.deepcopy(feed))
        leaves = [torch.as_tensor(leaf).detach().numpy() for leaf in pytree.tree_leaves(results) if leaf is not None]
        expected = dict(zip(results, leaves, strict=True)) if isinstance(results, dict) else leaves
        calls.append(([leaf.numpy() for leaf in pytree.tree_leaves(feed)], expected))
    return calls


def scripted(folder, module, feeds, inputs, **options):
    torch.jit.script(module).save(folder / "model.pt")
    return Upload(folder, calls_of(module, feeds), {"inputs": inputs, **options})


def traced(folder, module, feeds, **options):
    """It is traced on the first feed."""
    trace = torch.jit.trace(copy.deepcopy(module), copy.deepcopy(feeds[0]), strict=False, check_trace=False)
    trace.save(folder / "model.pt")
    return Upload(folder, calls_of(module, feeds), options)


def exported(folder, module, feeds, free=None, **options):
    """It is exported on the first feed, with `free` as its `dynamic_shapes`."""
    program = torch.export.export(copy.deepcopy(module), copy.deepcopy(feeds[0]), dynamic_shapes=free)
    torch.export.save(program, folder / "model.pt2")
    return Upload(folder, calls_of(module, feeds), options)


def normal(*shapes):
    """One feed of one input for each shape."""
    return [(torch.randn(shape),) for shape in shapes]
