"""Replacing a trained model's RoI heads with unfitted `SVMROIHeads`."""

from typing import Any

import torch
from torch import nn

from ..checkpoint.weights import remove_class_layers
from ..config.adapter import ConfigAdapter
from ..config.settings import Settings
from ..modeling import CentredBoxHead
from ..modeling.meta_arch.static_graph import supports_static_graph

_MIN_PROPOSALS = 200  # the refitted objectness is coarse


def supports_svm_heads(model: Any) -> bool:
    """Return True for a detector of only boxes, with the recommended preset's second stage."""
    return (
        hasattr(model, "roi_heads")
        and supports_static_graph(model)
        and isinstance(model.roi_heads.box_head, CentredBoxHead)
    )


def build_svm_model(config: ConfigAdapter, model: nn.Module, class_count: int) -> nn.Module:
    """Return a copy of `model` with `SVMROIHeads`, in eval mode, and update its `config`."""
    config.roi_heads_name, config.num_classes = "SVMROIHeads", class_count
    proposal_count = max(config.post_nms_topk_test or 0, _MIN_PROPOSALS)
    config.set_default(Settings.post_nms_topk_test, proposal_count)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for the class layers, which fine-tuning loads
        svm_model = config.build_model().eval()
    svm_model.load_state_dict(remove_class_layers(model.state_dict()), strict=False)
    return svm_model
