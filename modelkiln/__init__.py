"""Turn trained models into ONNX, and check each result against the original."""

from importlib.metadata import version

__version__ = version("modelkiln")
