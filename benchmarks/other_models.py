"""Write the benchmark's models that are not Keras's, unless the folder has them: FOLDER FILE…"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

_ENDLESS = """g (float[N, 3] x) => (float[N, 3] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = turn (int64 count, bool goes_on, float[N, 3] old) => (bool still, float[N, 3] new) {
        still = Identity(goes_on)  new = Neg(old)
    }>
}"""


def parsed(graph: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def chain(nodes: int) -> onnx.ModelProto:
    """Small residual layers of four nodes each, with a fixed batch and weights of their own."""
    random, count = np.random.default_rng(0), nodes // 4
    layers = (
        f"a{n} = MatMul(x{n}, w{n}) b{n} = Add(a{n}, c{n}) t{n} = Tanh(b{n}) x{n + 1} = Add(x{n}, t{n})"
        for n in range(count)
    )
    weights = {
        f"{kind}{n}": (random.standard_normal(shape) / count).astype(np.float32)
        for n in range(count)
        for kind, shape in (("w", (8, 8)), ("c", (8,)))
    }
    return parsed(f"g (float[1, 8] x0) => (float[1, 8] x{count}) {{ {' '.join(layers)} }}", **weights)


def dense(count: int) -> onnx.ModelProto:
    """16 MB for each layer."""
    random = np.random.default_rng(0)
    layers = " ".join(f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(a{n})" for n in range(count))
    weights = {f"w{n}": random.standard_normal((2048, 2048), np.float32) / 45 for n in range(count)}
    return parsed(f"g (float[1, 2048] x0) => (float[1, 2048] x{count}) {{ {layers} }}", **weights)


def write_resnet(path: Path) -> None:
    """A TorchScript file for us, and beside it the weights for a script of the user's own."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50(norm_layer=lambda width: torch.nn.BatchNorm2d(width, momentum=1))
    model(example := torch.randn(4, 3, 224, 224))  # Without these statistics, an untrained network's outputs explode.
    torch.jit.trace(model.eval(), example[:1]).save(path)
    torch.save(model.state_dict(), path.with_suffix(".weights"))


def write(path: Path) -> None:
    kind, _, number = path.stem.partition("-")
    if kind == "resnet":
        write_resnet(path)
    elif kind == "relu":
        onnx.save(parsed("g (float[1, 3, 1080, 1920] x) => (float[1, 3, 1080, 1920] y) { y = Relu(x) }"), path)
    else:
        onnx.save(parsed(_ENDLESS) if kind == "endless" else {"chain": chain, "dense": dense}[kind](int(number)), path)


if __name__ == "__main__":
    for each in (Path(sys.argv[1], name) for name in sys.argv[2:]):
        if not each.exists():
            write(each)
