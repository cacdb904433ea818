"""Branches that give one tensor as two results, as Keras's cuDNN branch does with the last state."""

from tf2onnx.tf_loader import find_function

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("If", "StatelessIf")
def branches(site: Site) -> None:
    """Give each result a tensor of its own. When tf2onnx renames a branch's tensors, it misses a repeated result."""
    names = (site.attribute(key) for key in ("then_branch", "else_branch"))
    for branch in (find_function(name) for name in names if isinstance(name, str)):
        for position, result in enumerate(branch.outputs):
            if result in branch.outputs[:position]:
                branch.outputs[position] = branch.make_node("Identity", [result]).output[0]
    site.as_stock()
