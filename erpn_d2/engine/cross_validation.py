"""Predicting each of a few images with a model that is refitted to the others."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import nn

from ..adaptation.views import View, Views
from ..inference.model_outputs import outputs_instances
from ..modeling.roi_heads.svm_layers import IMAGES_KEY
from ..utils.observer import Observer
from .refit_images import Record

FOLD_COUNT = 4


class StoredPredictions(nn.Module):
    """Returns predictions by image id, so that the evaluation loop can treat them as a model."""

    def __init__(self, model: Any, outputs: dict[Any, dict[str, Instances]]) -> None:
        super().__init__()
        # The evaluation reads which outputs a model has, and its anchors, from these.
        self.proposal_generator, self.pixel_mean = model.proposal_generator, model.pixel_mean
        if outputs_instances(model):
            self.roi_heads = nn.Identity()
        self._outputs = outputs

    def forward(self, records: list[Record]) -> list[dict[str, Instances]]:
        return [self._outputs[record["image_id"]] for record in records]


@torch.no_grad()
def predict_out_of_fold(
    model: nn.Module,
    views: Views,
    records: Sequence[Record],
    refit: Callable[[nn.Module, Views], object],
    observer: Observer,
) -> StoredPredictions:
    """Refit a copy of `model` for each fold of `records`, and predict the held-out images.

    Args:
        views: the cached views of `records`. At least two records have boxes, and those come first.
        refit: refits both stages, so that no fitted value depends on a held-out image.
    """
    fold_model, outputs = copy.deepcopy(model), {}
    first_views, fold_count = list(views.items)[: len(records)], min(FOLD_COUNT, len(records))
    for fold in range(fold_count):
        observer.progress("Cross-validating", fold, fold_count)
        held_out = range(fold, len(records), fold_count)
        refit(fold_model, views.select(set(range(len(records))).difference(held_out)))
        for index in held_out:
            record = records[index]
            outputs[record["image_id"]] = _predict_view(fold_model, first_views[index], record)
    observer.progress("Cross-validating", fold_count, fold_count)
    return StoredPredictions(model, outputs)


def _predict_view(model: Any, view: View, record: Record) -> dict[str, Instances]:
    width, height = view.image_sizes_wh[0].long().tolist()
    images = ImageList(view.features[IMAGES_KEY], [(height, width)])
    outputs = {"proposals": model.proposal_generator(images, view.features)[0]}
    if outputs_instances(model):
        outputs["instances"] = model.roi_heads(images, view.features, outputs["proposals"])[0]
    return {
        key: detector_postprocess(instances, record["height"], record["width"]).to("cpu")
        for key, (instances,) in outputs.items()
    }
