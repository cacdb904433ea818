"""Hide complex types from PyTorch's exporters, of which one refuses them and the other takes them in few operators.

Each complex tensor becomes a real one of the same shape, in the exporter's copy. The operators that make such tensors
or take them apart become twins, whose translations mark those places for `ComplexToRealPass`. All others stay.
"""

from modelkiln.conversion.sources.pytorch.edits.complex_numbers.program import program_as_real
from modelkiln.conversion.sources.pytorch.edits.complex_numbers.script import script_as_real

__all__ = ["program_as_real", "script_as_real"]
