"""Make both halves of a source from a module and two examples that it takes."""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.analysis.state import stateful_model
from modelkiln.conversion.sources.pytorch.eager.exporter import EagerExporter
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, EagerOriginal
from modelkiln.conversion.sources.pytorch.eager.snapshot import Snapshot


def eager_source(
    model: EagerModel,
    takes: Signature,
    examples: Sequence[Tensors],
    results: Tensors,
    context: Context,
    left_out: Collection[str] = (),
) -> Source:
    """`takes` has only the inputs. `results` are those for the first example, of which `left_out` are no outputs."""
    findings = context.findings
    findings.operators = dict(Counter(type(part).__name__ for part in model.module.modules()).most_common())
    own_names = {name + "_output" * (name in takes.input_names): name for name in results}
    specs = {
        name: TensorSpec(name=name, dtype=results[own].dtype.name, shape=None)
        for name, own in own_names.items()
        if own not in left_out
    }
    if not specs:
        raise ModelkilnError("unsupported_op", "The model returns no tensor.", "Make its forward() return its results.")
    findings.candidate_outputs = list(specs)
    asked = dict.fromkeys(match_name(name, specs, "output") for name in context.options.outputs)
    signature = replace(takes, outputs=[specs[name] for name in asked or specs])
    if context.options.code:
        findings.record(*_about_state(model, examples[0], results))
    exporter = EagerExporter(model, signature, list(own_names), examples, context)
    return Source(EagerOriginal(model, signature, own_names), exporter)


def _about_state(model: EagerModel, example: Tensors, results: Tensors) -> list[Edit]:
    """Refuse a model whose results depend on earlier calls. A cache settles after one call, and a counter does not."""
    name = type(model.module).__name__
    other = {key: array * 0.5 if array.dtype.kind == "f" else np.zeros_like(array) for key, array in example.items()}
    with Snapshot(model.module) as as_loaded:
        with contextlib.suppress(RunError):
            model.step(other)
        later = model.step(example)
        if not (changed := as_loaded.changes()):
            return []
        if as_loaded.written_parameters() or not are_the_same(results, later):
            raise stateful_model(name, changed)
        settled = Snapshot(model.module)
        model.step(example)
        restless = settled.changes()
    summary = (
        f"Every call changes {listed(restless)}, and the result is that of a first call. If a later call depends on "
        "that, make forward() take it as an input and return its new value."
    )
    return [Edit.assumed("constant", summary, "The second call gave the same.", restless)] if restless else []


def are_the_same(results: Tensors, others: Tensors) -> bool:
    return results.keys() == others.keys() and all(
        array.shape == others[name].shape and np.allclose(array, others[name], 1e-6, 0, equal_nan=True)
        for name, array in results.items()
    )
