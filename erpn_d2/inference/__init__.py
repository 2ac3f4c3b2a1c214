"""Prediction on images and videos, accelerated models and ONNX export."""

from .. import plugin  # noqa: F401  (the command line defers this import)
