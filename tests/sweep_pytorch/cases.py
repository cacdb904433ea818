"""All settings of the PyTorch sweep, by family and by name."""

from tests.sweep_pytorch import (
    adaptive_pooling,
    arithmetic,
    audio,
    detection,
    fast_path,
    indexing,
    layers,
    networks,
    packed,
    programs,
    quantised,
    windows,
)

_MODULES = (
    *(arithmetic, windows, indexing, layers, programs, networks, audio, adaptive_pooling),
    *(packed, fast_path, quantised, detection),
)
FAMILIES = {module.__name__.rpartition(".")[2]: module.CASES for module in _MODULES}
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}
assert len(CASES) == sum(map(len, FAMILIES.values())), "two cases share a name"
