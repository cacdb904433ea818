from tests.sweep import arithmetic, control_flow, detection, edge_values, indexing, keras_layers, windows

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.CASES
    for module in (windows, arithmetic, indexing, detection, edge_values, control_flow, keras_layers)
}
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}
assert len(CASES) == sum(map(len, FAMILIES.values())), "two cases share a name"
