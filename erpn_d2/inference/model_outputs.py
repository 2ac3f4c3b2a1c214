"""Which outputs a Detectron2 model has."""

from torch import nn


def outputs_instances(model: nn.Module) -> bool:
    """Return False for a model that only generates proposals, such as `ProposalNetwork`."""
    return hasattr(model, "roi_heads") or not outputs_proposals(model)


def outputs_proposals(model: nn.Module) -> bool:
    return getattr(model, "proposal_generator", None) is not None


def check_outputs_proposals(model: nn.Module) -> None:
    if not outputs_proposals(model):
        raise ValueError(f"{type(model).__name__} has no proposal generator, so no proposals.")
