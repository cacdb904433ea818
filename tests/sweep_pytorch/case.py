"""One setting of the PyTorch sweep, and how it is judged."""

import copy
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._pytree import tree_leaves

from tests.support import convert

ROUTES = ("torchscript", "pt2")
# Zeros, halves that round both ways, the corners of activations, values that saturate them, and a marker.
EDGE_REALS = [0, 0, 0, 1, 1, -1, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 3, -3, 6, 1e-3, -1e-3, 20, -20, 60, -120, -999]
# What is added to the batch and to the other free sizes, in each comparison.
GROWTH = ((0, 0), (2, 1), (0, 4), (2, 7), (0, 14), (2, 37))


@cache
def _stock_registry(opset, build=ONNXRegistry.from_torchlib):
    return build(opset)


def registry_built_once():
    """Share the exporter's table of operators between conversions, since building it takes most of a small one."""

    def copied(opset_version):
        registry = copy.copy(_stock_registry(opset_version))
        registry.functions = {operator: list(entries) for operator, entries in registry.functions.items()}
        return registry

    return mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(copied))


@dataclass(frozen=True)
class Input:
    """A negative size is free in the model, which is saved at its absolute value. A free first axis is the batch."""

    shape: tuple
    dtype: str = "float32"
    within: tuple | None = None
    make: Callable | None = None
    has_edges: bool = False

    @property
    def is_resizable(self):
        return any(size < 0 for size in self.shape[1:])

    def values(self, random, more_rows=0, more=0):
        shape = [size if size > 0 else (more if axis else more_rows) - size for axis, size in enumerate(self.shape)]
        if self.make:
            return np.asarray(self.make(random, shape), self.dtype)
        if self.dtype == "bool":
            return np.asarray(random.random(shape) < 0.5)
        if np.dtype(self.dtype).kind in "iu":
            return np.asarray(random.integers(*self.within or (-25, 25), shape, endpoint=True), self.dtype)
        if self.within:
            return np.asarray(random.uniform(*self.within, shape), self.dtype)
        values = random.standard_normal(shape) * 2
        edges = random.choice(EDGE_REALS, shape) if self.has_edges else values.round()
        return np.where(random.random(shape) < 0.6, edges, values).astype(self.dtype)


def real(*shape, within=None):
    """Moderate values with zeros and ties, for operators that add many together."""
    return Input(shape, within=within)


def edgy(*shape):
    return Input(shape, has_edges=True)


def whole(*shape, within=None, dtype="int64"):
    return Input(shape, dtype, within)


class Setting(nn.Module):
    """A function as a module. Its layer, if it has one, is the function's first argument."""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *tensors):
        return self.function(*tensors) if self.layer is None else self.function(self.layer, *tensors)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable | None
    inputs: tuple
    layer: Callable | None = None  # It makes a module. Without a function, that is the model.
    is_scripted: bool = False
    is_training: bool = False
    is_decomposed: bool = False
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-4
    is_frozen: bool = False
    routes: tuple = ROUTES  # The ways in which PyTorch can save it.
    finish: Callable | None = None  # It takes the module and a maker of inputs, and returns the model to save.
    compare: Callable | None = None  # It takes our array and PyTorch's, in place of `tolerance`.

    def judge(self, route):
        """Returns the outcome, and its details unless it is "right"."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        module, examples = self._module(), tuple(torch.from_numpy(spec.values(random)) for spec in self.inputs)
        with tempfile.TemporaryDirectory() as folder, registry_built_once():
            if self.finish:
                module = self.finish(module, lambda: tuple(torch.from_numpy(x.values(random)) for x in self.inputs))
            path, options = (self._save_program if route == "pt2" else self._save_script)(module, examples, folder)
            result = convert(path, **options | self.options)
            if error := result.error:
                is_named = error.details.get("operators") or "is random at inference" in error.message
                is_caught = error.code == "validation_failed"
                return "refused by name" if is_named else "wrong and caught" if is_caught else "broken", error.message
            if result.report.validation.verdict != "passed":
                return "warned", str(result.report.validation.reason)
            try:
                self._compare(result, module.eval(), random)
            except Exception as difference:
                warnings = [
                    warning
                    for warning in result.report.warnings
                    if "differ" in warning and result.report.validation.edge_differences
                ]
                details = " ".join(str(difference).split())
                return ("warned", warnings[0]) if warnings else ("wrong and not caught", details)
            retries = [edit.summary for edit in result.report.edits if edit.kind == "step_left_out"]
            return ("right after a retry", retries[0]) if retries else ("right", "")

    def _module(self):
        torch.manual_seed(0)
        layer = self.layer and self.layer()
        module = Setting(self.function, layer) if self.function else layer
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2) if "var" in name else tensor.normal_(0, 0.4)
        return module.train(self.is_training)

    @property
    def _is_resizable(self):
        return any(spec.is_resizable for spec in self.inputs)

    def _save_script(self, module, examples, folder):
        path = Path(folder, "model.pt")
        made = torch.jit.script(module) if self.is_scripted else torch.jit.trace(module, examples, check_trace=False)
        torch.jit.save(torch.jit.freeze(made) if self.is_frozen else made, path)
        if not (self._is_resizable or self.is_scripted or self.is_frozen):
            return path, {}
        shapes = [
            [size if size > 0 else f"size{-size}" if axis else "batch" for axis, size in enumerate(spec.shape)]
            for spec in self.inputs
        ]
        entries = enumerate(zip(self.inputs, shapes, strict=True))
        return path, {
            "inputs": [{"name": f"in{n}", "shape": shape, "dtype": spec.dtype} for n, (spec, shape) in entries]
        }

    def _save_program(self, module, examples, folder):
        path, free = Path(folder, "model.pt2"), torch.export.ShapesCollection()
        for spec, example in zip(self.inputs, examples, strict=True):
            free[example] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if size < 0}
        program = torch.export.export(module, examples, dynamic_shapes=free if self._is_resizable else None)
        torch.export.save(program.run_decompositions() if self.is_decomposed else program, path)
        return path, {}

    def _compare(self, result, module, random):
        declared = [spec.shape for spec in result.report.inputs]
        pairs = list(zip(declared, self.inputs, strict=True))
        has_free_batch = all(isinstance(shape[0], str) for shape, spec in pairs if spec.shape[0] < 0)
        # torch.export fixes a size for which it cannot prove that the graph holds.
        has_free_sizes = all(
            any(isinstance(size, str) for size in shape[1:]) for shape, spec in pairs if spec.is_resizable
        )
        for more_rows, more in GROWTH:
            arrays = [spec.values(random, more_rows * has_free_batch, more * has_free_sizes) for spec in self.inputs]
            with torch.no_grad():
                expected = [tensor.numpy() for tensor in tree_leaves(module(*map(torch.tensor, arrays)))]
            for actual, wanted in zip(result.run(*arrays).values(), expected, strict=True):
                if self.compare:
                    self.compare(actual, wanted)
                elif wanted.dtype.kind == "f":
                    # A trace, once loaded, makes doubles of integers times a number.
                    actual = actual.astype(wanted.dtype) if actual.dtype == np.float64 else actual
                    np.testing.assert_allclose(actual, wanted, rtol=self.tolerance, atol=self.tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(actual, wanted, strict=True)


SCRIPT_FORMS = {"": {}, "-scripted": {"is_scripted": True}, "-frozen": {"is_frozen": True}}


def in_each_form(name, make, *inputs, forms=SCRIPT_FORMS, **settings):
    """A module that only TorchScript can hold: traced, scripted and frozen."""
    return [layer(name + form, make, *inputs, routes=ROUTES[:1], **SCRIPT_FORMS[form], **settings) for form in forms]


def case(name, function, *inputs, **settings):
    return Case(name, function, inputs, **settings)


def layer(name, make, *inputs, call=None, **settings):
    return Case(name, call, inputs, make, **settings)
