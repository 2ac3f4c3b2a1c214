"""ONNX export of the whole detector, and verification of the graph against PyTorch."""

import io
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..modeling import ERPN, ERPNROIHeads, RCNNWithProposals
from ..modeling.meta_arch.static_graph import predict_padded, supports_static_graph
from .acceleration import accelerate
from .model_outputs import outputs_proposals
from .onnx_batching import add_batch_axis
from .onnx_predictor import run_session

OPSET_VERSION = 17
OUTPUT_NAMES = ("boxes", "scores", "classes", "proposal_boxes", "objectness_logits")

_TRACE_IMAGE_SIZE = 257, 331
_BOX_TOLERANCE = 0.5  # pixels
_SCORE_TOLERANCE = 0.01
_MASK_TOLERANCE = 0.05
_MAX_SIGMOID_SLOPE = 0.25  # converts a logit difference to an upper bound of the score difference
_MIN_MATCH_FRACTION = 0.9  # rounding can move a box across a threshold, or reorder tied boxes


class _SingleImageModel(nn.Module):
    """Maps an (H, W, 3) uint8 RGB image to `OUTPUT_NAMES`, and any masks. It modifies `model`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._has_masks = model, getattr(model.roi_heads, "mask_on", False)
        self._is_static = supports_static_graph(model)
        model.roi_heads.mask_on = False

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        model = self.model
        pixels = (image.flip(2) if model.input_format == "BGR" else image).float().permute(2, 0, 1)
        if not self._is_static:
            outputs, features = _run_stages(model, pixels)
            if not self._has_masks:
                return outputs
            return *outputs, _predict_masks(model.roi_heads, features, outputs[0], outputs[2])
        height, width = image.shape[:2]  # tensors, in a trace
        if (multiple := model.backbone.size_divisibility) > 1:
            right, bottom = ((multiple - size % multiple) % multiple for size in (width, height))
            pixels = F.pad(pixels, (0, right, 0, bottom))
        sizes_wh = torch.stack([width, height] * 2).float()[None]  # type: ignore[list-item]
        predictions = predict_padded(model, pixels[None], sizes_wh)
        detections, proposals = predictions.detections, predictions.proposals
        is_kept, is_proposal = detections.valid_mask[0], proposals.valid_mask[0]
        return (
            *(x[0][is_kept] for x in (detections.boxes, detections.scores, detections.classes)),
            *(x[0][is_proposal] for x in (proposals.boxes, proposals.logits)),
        )


def _run_stages(model: Any, pixels: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """Return the outputs of `_SingleImageModel` by Detectron2's interfaces, and the features."""
    batch = model.preprocess_image([{"image": pixels}])
    features = model.backbone(batch.tensor)
    (proposals,), _ = model.proposal_generator(batch, features)
    rois = proposals
    if torch.jit.is_tracing() and type(model.roi_heads) is not ERPNROIHeads:
        # Detectron2's heads would trace the count as a constant. NMS removes the repetitions.
        generator = model.proposal_generator
        selector = generator.selectors[False] if isinstance(generator, ERPN) else None
        limit = selector.post_nms_topk if selector else generator.post_nms_topk[False]
        rois = proposals[torch.arange(limit) % proposals.objectness_logits.shape[0]]
    (detections,), _ = model.roi_heads(batch, features, [rois])
    return (
        *(detections.pred_boxes.tensor, detections.scores, detections.pred_classes),
        *(proposals.proposal_boxes.tensor, proposals.objectness_logits),
        *([detections.pred_masks[:, 0]] if detections.has("pred_masks") else []),
    ), features


def _predict_masks(
    roi_heads: Any, features: dict[str, Tensor], boxes: Tensor, classes: Tensor
) -> Tensor:
    """Return (D, M, M) probabilities. Detectron2's mask head would trace D as a constant."""
    boxes, classes = F.pad(boxes, (0, 0, 0, 1)), F.pad(classes, (0, 1))  # D may be 0
    pooled = roi_heads.mask_pooler(
        [features[name] for name in roi_heads.mask_in_features], [Boxes(boxes)]
    )
    logits = roi_heads.mask_head.layers(pooled)
    channels = classes.clamp(max=roi_heads.mask_head.predictor.out_channels - 1)
    return logits[torch.arange(logits.shape[0]), channels][:-1].sigmoid()


def export_onnx(
    model: Any, metadata: Mapping[str, str], batch_limits: tuple[int, int] | None = None
) -> bytes:
    """Export `model` to ONNX.

    Args:
        metadata: stored as the graph's `metadata_props`.
        batch_limits: the maximum numbers of detections and proposals, to `add_batch_axis`.
    Returns:
        A serialized graph that maps "image", (H, W, 3) uint8 RGB of any size, to `OUTPUT_NAMES`.
        Boxes are in the pixels of that image.
    """
    import onnx

    is_rcnn = type(model) in (GeneralizedRCNN, RCNNWithProposals) and outputs_proposals(model)
    if not is_rcnn or getattr(model.roi_heads, "keypoint_on", False):
        raise ValueError("Only a two-stage detector of boxes or masks can be exported to ONNX")
    output_names = [*OUTPUT_NAMES, *["masks"] * getattr(model.roi_heads, "mask_on", False)]
    axis_names = ["detections"] * 3 + ["proposals"] * 2 + ["detections"]
    output_axes = {name: {0: axis} for name, axis in zip(output_names, axis_names, strict=False)}
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TracerWarnings; `check_agreement` verifies the graph
        torch.onnx.export(
            _SingleImageModel(accelerate(model).cpu()).eval(),
            (torch.randint(256, (*_TRACE_IMAGE_SIZE, 3), dtype=torch.uint8),),
            buffer,
            input_names=["image"],
            output_names=output_names,
            dynamic_axes={"image": {0: "height", 1: "width"}, **output_axes},
            opset_version=OPSET_VERSION,
            dynamo=False,  # torch.export does not support NMS's data-dependent shapes
        )
    graph = onnx.load_from_string(buffer.getvalue())
    if batch_limits:
        limits = dict(zip(("detections", "proposals"), batch_limits, strict=True))
        add_batch_axis(
            graph,
            [limits[axis[0]] for axis in output_axes.values()],
            ["scores", "objectness_logits"],
        )
    onnx.helper.set_model_props(graph, dict(metadata))
    return graph.SerializeToString()


@torch.no_grad()
def check_agreement(graph: bytes, model: Any, images: Iterable[np.ndarray]) -> list[int]:
    """Compare the outputs of `graph` under onnxruntime with those of `model`.

    Args:
        images: (H, W, 3) uint8 RGB arrays.
    Returns:
        The number of detections per image.
    Raises:
        ValueError: if too few detections or proposals match.
    """
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    detection_counts = []
    for image in images:
        try:
            actual = list(run_session(session, image).values())
        except Exception as error:  # onnxruntime's errors have no common base class
            raise ValueError(f"The exported model fails on another input size: {error}") from None
        pixels = torch.tensor(image).permute(2, 0, 1)
        expected, _ = _run_stages(model, pixels.flip(0) if model.input_format == "BGR" else pixels)
        location = f"in a {image.shape[1]}x{image.shape[0]} image"
        rows = [_scale_by_tolerance(*x[:3], *x[5:]) for x in (actual, expected)]
        _check_rows_match(rows[0], rows[1], f"detections {location}")
        if np.ptp(image) > 0:  # on a constant image all anchors tie, so their order is arbitrary
            rows = [
                _scale_by_tolerance(x[3], x[4] * _MAX_SIGMOID_SLOPE) for x in (actual, expected)
            ]
            _check_rows_match(rows[0], rows[1], f"proposals {location}")
        detection_counts.append(len(expected[0]))
    return detection_counts


def _scale_by_tolerance(
    boxes: Tensor, scores: Tensor, classes: Tensor | None = None, masks: Tensor | None = None
) -> Tensor:
    """Return one row per box, scaled so that matching rows differ by at most 1 in each column."""
    columns = [boxes / _BOX_TOLERANCE, scores / _SCORE_TOLERANCE]
    if classes is not None:
        columns.append(2 * classes)
    if masks is not None:
        columns.append(masks.flatten(1) / _MASK_TOLERANCE)
    return torch.column_stack(columns).cpu()


def _check_rows_match(actual: Tensor, expected: Tensor, description: str) -> None:
    match_count = int((torch.cdist(actual, expected, p=torch.inf) <= 1).any(dim=0).sum())
    row_count = max(len(actual), len(expected))
    if match_count < int(_MIN_MATCH_FRACTION * row_count) or (row_count and not match_count):
        raise ValueError(
            f"The exported model disagrees with PyTorch: ONNX has {len(actual)} and PyTorch "
            f"{len(expected)} {description}, of which {match_count} match"
        )
