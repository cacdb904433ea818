"""Pair a frozen graph's exporter with the original that it was frozen from."""

from collections.abc import Mapping
from dataclasses import replace

from modelkiln.contract.report import Dimension
from modelkiln.conversion.sources.interface import Source
from modelkiln.conversion.sources.tensorflow.exporter.export import FrozenGraphExporter
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.edits.batch_norm import drop_averaging
from modelkiln.conversion.sources.tensorflow.graph.structure.cuts import CutName
from modelkiln.conversion.sources.tensorflow.original import GraphRunner, LoadUntouched, TensorFlowOriginal


def make_source(
    frozen: Frozen,
    runner: GraphRunner,
    saved_shapes: Mapping[str, list[Dimension]],
    *,
    offers_frozen_graph: bool,
    writes_pairs: bool = False,
    cut_name: CutName = lambda tensor: tensor,
    load_untouched: LoadUntouched = lambda: None,
) -> Source:
    """Make both halves. `cut_name` gives the name by which `inputs` and `outputs` know a tensor, if they do."""
    # ONNX has one namespace for inputs and outputs.
    outputs = {name + "_output" * (name in frozen.inputs): tensor for name, tensor in frozen.outputs.items()}
    frozen = replace(frozen, outputs=outputs)
    exported = replace(frozen.with_state_as_ends(), graph=frozen.graph.copy())
    drop_averaging(exported.graph)
    exporter = FrozenGraphExporter(
        exported, cut_name, offers_frozen_graph=offers_frozen_graph, writes_pairs=writes_pairs
    )
    return Source(TensorFlowOriginal(runner, frozen, saved_shapes, load_untouched), exporter)
