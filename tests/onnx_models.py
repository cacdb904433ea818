"""Small ONNX models, written in ONNX's text syntax."""

import onnx.parser


def parse(graph, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {graph}')


def doubling(factor=2.0):
    return parse(
        f"g (float[N, 3] x) => (float[N, 3] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    ).SerializeToString()


ENDLESS = """
    g (float[N, 3] x) => (float[N, 3] y) <bool always = {1}> {
        y = Loop("", always, x) <body = body (int64 i, bool go, float[N, 3] v) => (bool again, float[N, 3] w) {
            again = Identity(go)
            w = Neg(v)
        }>
    }"""


def endless():
    """Keeps a job running until it is stopped."""
    return parse(ENDLESS).SerializeToString()


def saved(folder, graph, opset=17, **weights):
    """`weights` become initializers."""
    model = parse(graph, opset) if isinstance(graph, str) else graph
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
