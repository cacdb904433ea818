"""The limits on a model's inputs and outputs."""

import math
from collections.abc import Sequence

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Dimension
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import MOST_ELEMENTS

_MOST_AXES = 32
_MOST_ENDS = 10_000
_LONGEST_NAME = 2000


def refuse_absurd_ends(signature: Signature, options: Options) -> None:
    """Refuse inputs that no trial could be made for, and names that no report could hold."""
    for spec in signature.inputs:
        _refuse_an_absurd_shape(spec.name, spec.shape or [])
    for asked in options.inputs:
        _refuse_an_absurd_shape(asked.name, asked.shape or [])
    ends = [*signature.inputs, *signature.outputs]
    if len(ends) > _MOST_ENDS:
        message = f"The model has {len(ends):,} inputs and outputs, and the limit is {_MOST_ENDS:,}."
        raise ModelkilnError("limit_exceeded", message, "Name the ones that you need in `outputs`.")
    names = (str(name) for spec in ends for name in (spec.name, *(spec.shape or ())))
    if long := [name for name in names if len(name) > _LONGEST_NAME]:
        message = f"The name {listed(long, limit=1)} has more than {_LONGEST_NAME:,} characters."
        raise ModelkilnError(
            "limit_exceeded", message, "Give shorter names as a list in `rename_inputs` or `rename_outputs`."
        )


def _refuse_an_absurd_shape(name: str, shape: Sequence[Dimension]) -> None:
    if len(shape) > _MOST_AXES or math.prod(size for size in shape if isinstance(size, int)) > MOST_ELEMENTS:
        message = (
            f"{listed([name])} has the shape [{listed(map(str, shape))}], and an input may have at most "
            f"{_MOST_AXES} axes and {MOST_ELEMENTS:,} values."
        )
        raise ModelkilnError("limit_exceeded", message, "Give it the shape that it has in use, with `inputs`.")
