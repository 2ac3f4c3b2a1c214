"""Adapting a trained model to a new domain and to new classes, without gradients."""

from .adapt import adapt, refit_model
from .svm_model import build_svm_model
from .views import extract_views

__all__ = ["adapt", "build_svm_model", "extract_views", "refit_model"]
