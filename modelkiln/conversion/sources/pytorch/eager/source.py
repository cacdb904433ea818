"""Make both halves of a source from a module and two examples that it takes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.eager.explicit_state import stateful_exporter
from modelkiln.conversion.sources.pytorch.eager.exporter import EagerExporter
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, EagerOriginal, StatefulOriginal
from modelkiln.conversion.sources.pytorch.eager.state import find_state


def eager_source(
    model: EagerModel,
    takes: Signature,
    examples: Sequence[Tensors],
    results: Tensors,
    context: Context,
    left_out: Collection[str] = (),
    earlier: Mapping[bytes, Tensors] | None = None,
) -> Source:
    """`takes` has only the inputs. `results` are those for the first example, of which `left_out` are no outputs.

    `earlier` has the results of runs that were made already, by the digest of their feeds.
    """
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
    state, edits = find_state(model, takes.inputs, examples[0]) if context.options.code else ([], [])
    findings.record(*edits)
    if state:
        signature, exporter = stateful_exporter(model, state, signature, list(own_names), examples, context)
        return Source(StatefulOriginal(model, signature, own_names), exporter)
    exporter = EagerExporter(model, signature, list(own_names), examples, context)
    return Source(EagerOriginal(model, signature, own_names, earlier), exporter)
