"""Detection matching, and the metrics and evaluators that are built on it."""

from .build import build_evaluator
from .proposal_recall import ProposalRecallEvaluator

__all__ = ["ProposalRecallEvaluator", "build_evaluator"]
