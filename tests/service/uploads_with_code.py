"""Small models with classes of their own, to upload to a service."""

import runpy

import onnxruntime
import torch

from tests.support import noise

X = noise(3, 4)
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.linear(x).tanh()
"""
LAYERS = """
import keras

class Cubed(keras.layers.Layer):
    def call(self, x):
        return x * x * x
"""


def net_in(folder):
    """Write the class and a training checkpoint, and return what the model gives for X."""
    (folder / "model.py").write_text(NET)
    net = runpy.run_path(folder / "model.py")["Net"]()
    torch.save({"epoch": 3, "model": net.state_dict()}, folder / "checkpoint.pt")
    return net(torch.tensor(X)).detach()


def first_output(path, *arrays, **feed):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, feed or {session.get_inputs()[0].name: arrays[0]})[0]


def contents(*paths):
    return {path.name: path.read_bytes() for path in paths}
