"""The edits that the options `inputs` and `outputs` make, which are the same for every format."""

from collections.abc import Iterator

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import Options
from modelkiln.conversion.core.input_shapes import asked_inputs
from modelkiln.conversion.core.signature import Signature


def asked_edits(signature: Signature, options: Options) -> Iterator[Edit]:
    """The records for a source that has been loaded with these options."""
    if options.inputs:
        names = list(asked_inputs(signature.inputs, options))
        yield Edit.asked("cut", f"The model takes {listed(names)}, as `inputs` asks.", "inputs", names)
    if options.outputs:
        names = signature.output_names
        yield Edit.asked("cut", f"The model ends at {listed(names)}, as `outputs` asks.", "outputs", names)
    for name, shape in signature.saved_shapes.items():
        summary = f"{name} was saved with the shape {shape}, and takes other sizes, as `inputs` asks."
        yield Edit.asked("resized", summary, "inputs", [name])
