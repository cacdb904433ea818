"""Fourier transforms, their windows, and the ends of complex tensors, in forms that TensorRT takes.

The exporters never see a complex type: `edits/complex_numbers/` has put a real-valued twin, such as
`modelkiln::stft`, in place of each operator that needs one. `ComplexToRealPass` completes what is written here.
"""

from modelkiln.conversion.sources.pytorch.translations.fourier import (  # noqa: F401  Importing them lists their translations.
    parts,
    short_time,
    transforms,
    windows,
)
