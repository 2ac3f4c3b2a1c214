"""Refitting a trained model to the views of a few labeled images."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.boxes import get_box_sizes
from ..modeling import ERPN, CandidateRefiner, FittedAnchorGenerator
from ..modeling.sampling import create_seeded_generator
from ..svm.search import Search
from .linear_head import OUTPUTS_PER_ANCHOR, refit_head, sample_positions
from .roi_samples import ROISampleCollector
from .svm_fitting import DEFAULT_SEARCH, fit_svm_heads
from .views import MAX_CACHED_VIEWS, Example, Labels, View, Views, extract_views

_POSITION_COUNT = 14_000  # in total, over all views
_NEW_CLASS_POSITION_COUNT = 8000  # the second stage compensates for coarser proposals
_ANCHOR_SAMPLE_COUNT = 2000


def adapt(model: nn.Module, examples: Iterable[Example], seed: int = 0) -> nn.Module:
    """Adapt a model's proposals to the domain of a few labeled images.

    The anchors, the dense head and the SVM are refitted. The backbone and the RoI heads are not,
    so the result is class-agnostic proposals, and no new classes.

    Args:
        model: a model with the recommended preset's proposal generator. It is not modified.
        examples: at most `MAX_EXAMPLES` Detectron2 training inputs ("image", and "instances" with
            `gt_boxes`), at the size that inference will use.
        seed: the seed of the augmentation and the sampling.

    Returns:
        An adapted copy of `model`, in eval mode.
    """
    adapted = copy.deepcopy(model).eval()
    refit_model(adapted, extract_views(adapted, examples, seed, first_stage_only=True), seed=seed)
    return adapted


@torch.no_grad()
def refit_model(
    model: Any,
    views: Views,
    *,
    new_classes: bool = False,
    search: Search = DEFAULT_SEARCH,
    seed: int = 0,
) -> dict[str, float]:
    """Refit the first stage of `model` in place.

    Args:
        new_classes: also fit the second stage of a model from `build_svm_model`.
        search: selects the second stage's C and gamma.

    Returns:
        With `new_classes`, that "C" and "gamma".
    """
    erpn, generator = _get_adaptable_erpn(model), create_seeded_generator(model.device, seed, 1)
    # Every class gets the same total weight, because AP is a mean over the classes.
    class_weights = 1 / torch.cat([x.classes for x in views.labels]).bincount().clamp(min=1)
    _refit_anchors(erpn.anchor_generator, views.labels, class_weights, generator)
    collector = None
    if new_classes:
        collector = ROISampleCollector(model.roi_heads, views.labels, class_weights, generator)

    position_count = _NEW_CLASS_POSITION_COUNT if new_classes else _POSITION_COUNT
    positions, cached_views = [], []
    for index, view in enumerate(views.items):
        positions.append(
            sample_positions(
                view.features[erpn.in_features[0]][0],
                erpn.anchor_generator.strides[0],
                erpn.anchor_generator.shapes.reshape(-1, 2),
                view.labels.boxes,
                class_weights[view.labels.classes],
                position_count // len(views.labels),
                generator,
            )
        )
        if index < MAX_CACHED_VIEWS:
            cached_views.append(view)
        elif collector:  # its features are not kept until there are proposals
            collector.add_view(index, view)
    refit_head(erpn.head, positions, erpn.box2box_transform)
    dense_predictions = [erpn.predict_dense(v.features, v.image_sizes_wh) for v in cached_views]
    if erpn.refiner is not None:
        erpn.refiner.reset_state()
        if not new_classes:  # it raises recall, but lowers the AP of an SVM second stage
            _refit_refiner(erpn, cached_views, dense_predictions)
    if not collector:
        return {}
    proposals = list(map(erpn.predict_proposals, dense_predictions))
    for index, view in enumerate(cached_views):
        collector.add_view(index, view, proposals[index])
    return fit_svm_heads(
        model.roi_heads, collector.get_samples(), cached_views, proposals, search, seed
    )


def _refit_anchors(
    anchor_generator: FittedAnchorGenerator,
    labels: list[Labels],
    class_weights: Tensor,
    generator: torch.Generator,
) -> None:
    weights = class_weights[torch.cat([x.classes for x in labels])]
    indices = torch.multinomial(weights, _ANCHOR_SAMPLE_COUNT, True, generator=generator)
    anchor_generator.fit(get_box_sizes(torch.cat([x.boxes for x in labels]))[indices])


def _refit_refiner(erpn: Any, views: list[View], dense_predictions: list[Any]) -> None:
    for view, dense in zip(views, dense_predictions, strict=True):
        padded_gt_boxes = F.pad(view.labels.boxes, (0, 0, 0, 1))[None]
        samples = erpn.refiner.extract_candidate_samples(
            dense, padded_gt_boxes, erpn.selectors[False]
        )
        # All views of an image belong to one cross-validation fold.
        group_id = padded_gt_boxes.new_full((1,), view.labels.image_index)
        erpn.refiner.fitter.bank.add({**samples, "fingerprint": group_id})
    erpn.refiner.refit(0)


def _get_adaptable_erpn(model: nn.Module) -> Any:
    erpn = getattr(model, "proposal_generator", None)
    if not (
        isinstance(erpn, ERPN)
        and len(erpn.in_features) == 1
        and isinstance(erpn.anchor_generator, FittedAnchorGenerator)
        and isinstance(erpn.refiner, CandidateRefiner | None)
        and isinstance(erpn.head.conv, nn.Conv2d)
        and type(erpn.head.conv.norm) is not nn.GroupNorm
        and erpn.head.per_cell
    ):
        raise ValueError(
            "adapt requires the recommended preset's proposal generator: ERPN on one feature map, "
            "with FittedAnchorGenerator, a per-cell head with one hidden layer and no group "
            "norm, and CandidateRefiner or no refiner"
        )
    min_channels = OUTPUTS_PER_ANCHOR * erpn.head.objectness_logits.out_channels
    if erpn.head.hidden_channels < min_channels:
        raise ValueError(
            f"adapt requires a head with at least {min_channels} hidden channels "
            f"(MODEL.RPN.CONV_DIMS), got {erpn.head.hidden_channels}"
        )
    return erpn
