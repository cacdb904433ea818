"""The edits that make a TorchScript graph one that the exporter converts rightly, in their order."""

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.edits.branch_writes import copy_written_results
from modelkiln.conversion.sources.pytorch.edits.branches import fix_branches
from modelkiln.conversion.sources.pytorch.edits.complex_numbers import script_as_real
from modelkiln.conversion.sources.pytorch.edits.nested_tensors import take_the_nested_path, unnest
from modelkiln.conversion.sources.pytorch.edits.number_casts import spell_out_number_casts
from modelkiln.conversion.sources.pytorch.edits.packed_sequences import packed_ranks, unpack_sequences
from modelkiln.conversion.sources.pytorch.edits.quantised_tensors import (
    compute_in_float,
    dequantise_results,
    keep_weights_quantised,
    quantised_contents,
)
from modelkiln.conversion.sources.pytorch.edits.ranks import fix_ranks
from modelkiln.conversion.sources.pytorch.edits.results import flatten_results
from modelkiln.conversion.sources.pytorch.edits.view_writes import rewrite_view_writes
from modelkiln.conversion.sources.pytorch.script_arguments import ScriptArguments


def prepare_for_export(
    module: Any, arguments: ScriptArguments, examples: Sequence[torch.Tensor], has_traced_code: bool
) -> Any:
    """Edit the module's graph. Returns what the module gives for the examples."""
    graph = module.forward.graph

    def given() -> list[Any]:
        return arguments.with_defaults([example.clone() for example in examples])

    take_the_nested_path(graph)
    fix_branches(module, given())
    fix_ranks(module, given())
    unnest(graph)
    rewrite_view_writes(module, given())
    copy_written_results(module)
    script_as_real(module, given())
    spell_out_number_casts(graph, has_traced_code)
    flatten_results(graph)
    quantised, ranks = quantised_contents(module, given()), packed_ranks(module, given())
    dequantise_results(graph, quantised)

    # The exporter calls the module, which keeps the graph of its first call. The edits below leave none that runs.
    with torch.no_grad(), torch.jit._fuser.optimized_execution(False):
        results = module(*given())
    compute_in_float(graph, quantised)
    keep_weights_quantised(graph)
    unpack_sequences(graph, ranks)
    for position, entry in reversed(list(enumerate(arguments.parameters, 1))):
        if entry.name not in arguments.inputs_of:
            graph.eraseInput(position)
    return results
