"""What the `erpn` commands do, as functions."""

from .. import plugin  # noqa: F401  (the command line defers this import)
from ..config.auto_config import configure_topk_limits
from ..config.loading import load_config
from ..data.splits import DatasetSource
from ..inference.onnx_predictor import OnnxPredictor
from ..inference.prediction import predict
from ..inference.predictor import Predictor
from ..run_directory import Run
from ..utils.observer import Observer
from .evaluation import evaluate
from .inspection import inspect_dataset
from .recipe_mixin import RecipeMixin
from .refit_images import draw_records
from .refitting import refit
from .training import train

__all__ = [
    "DatasetSource",
    "Observer",
    "OnnxPredictor",
    "Predictor",
    "RecipeMixin",
    "Run",
    "configure_topk_limits",
    "draw_records",
    "evaluate",
    "inspect_dataset",
    "load_config",
    "predict",
    "refit",
    "train",
]
