"""Running a box detector on the tiles of a large image, and merging its outputs."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances, pairwise_ioa
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import batched_nms

from ..data.slicing import Slicing

GPU_BATCH_SIZE = 8  # on a CPU, batches only add cache misses

_EDGE_MARGIN = 3  # input pixels; a box this close to a tile's inner edge counts as cut
_NMS_THRESHOLD = 0.5
_MIN_COVERAGE = 0.7  # of a fragment by a whole detection, at which it is the same object
_MIN_SCORE_RATIO = 0.5  # of that detection's score to the fragment's
_MAX_FRAGMENTS = 2000
_STRIP_PIXELS = 2**22

type Window = tuple[int, int, int, int]


class SlicedModel(nn.Module):
    """Calls `predict_sliced` for Detectron2's inputs, whose images must not be resized."""

    def __init__(self, model: Any, slicing: Slicing, resize: T.Augmentation) -> None:
        super().__init__()
        self.model, self._slicing, self._resize = model, slicing, resize
        self.train(model.training)

    def forward(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        batch_size = GPU_BATCH_SIZE if self.model.device.type == "cuda" else 1
        arguments = self._run_model, self._slicing, self._resize, batch_size
        return [predict_sliced(x["image"].permute(1, 2, 0).numpy(), *arguments) for x in inputs]

    def _run_model(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{key: x.to("cpu") for key, x in output.items()} for output in self.model(inputs)]


def predict_sliced(
    pixels: np.ndarray,
    run_model: Callable[[list[dict[str, Any]]], list[dict[str, Any]]],
    slicing: Slicing,
    resize: T.Augmentation,
    batch_size: int,
) -> dict[str, Any]:
    """Return Detectron2's output dict for (H, W, 3) `pixels`, which are not copied.

    Args:
        run_model: returns outputs on the CPU. Its limits apply to each tile.
        resize: for the whole image, if `slicing.has_large_objects`.
    """
    height, width = pixels.shape[:2]
    windows, outputs = slicing.list_windows(width, height), []
    for batch in itertools.batched(windows, batch_size):
        tiles = [pixels[y0:y1, x0:x1] for x0, y0, x1, y1 in batch]
        resizes = [slicing.build_resize(*tile.shape[1::-1]) for tile in tiles]
        outputs += run_model(
            [_make_input(r.apply_image(x), r.h, r.w) for r, x in zip(resizes, tiles, strict=True)]
        )
    tile_detections, whole_detections = [output["instances"] for output in outputs], None
    if slicing.has_large_objects:
        aug_input = T.AugInput(_shrink_in_strips(pixels))
        resize(aug_input)
        outputs += run_model([_make_input(aug_input.image, height, width)])
        whole_detections = outputs[-1]["instances"]
    merged = {"instances": merge_detections(tile_detections, windows, whole_detections, slicing)}
    if "proposals" in outputs[0]:
        origins = [*(window[:2] for window in windows), (0, 0)]
        merged["proposals"] = _merge_proposals(
            [x["proposals"] for x in outputs], origins, (height, width)
        )
    return merged


def _shrink_in_strips(pixels: np.ndarray) -> np.ndarray:
    """Average blocks down to about `_STRIP_PIXELS`. Resizing at once would copy the image."""
    factor = max(1, int((pixels.shape[0] * pixels.shape[1] / _STRIP_PIXELS) ** 0.5))
    if factor == 1 or pixels.dtype != np.uint8:
        return pixels
    row_count = factor * max(1, _STRIP_PIXELS // (factor * pixels.shape[1]))
    strips = (pixels[start : start + row_count] for start in range(0, len(pixels), row_count))
    return np.concatenate([np.asarray(Image.fromarray(strip).reduce(factor)) for strip in strips])


def _make_input(pixels: np.ndarray, height: int, width: int) -> dict[str, Any]:
    image = torch.from_numpy(np.array(pixels, order="C")).permute(2, 0, 1)
    return {"image": image, "height": height, "width": width}


def merge_detections(
    tiles: list[Instances], windows: list[Window], whole_image: Instances | None, slicing: Slicing
) -> Instances:
    """Merge detections, so that an object has one, also if a tile's edge cuts it.

    Args:
        tiles: the detections of each of `windows`, in its own coordinates.
        whole_image: those of the resized image. Only the ones larger than the overlap are used.
    """
    image_size_wh = torch.tensor(windows[-1][2:])
    image_size, margin = windows[-1][:1:-1], _EDGE_MARGIN / slicing.scale
    whole_rows, fragment_rows = [], []  # each (K, 6): box, score and class
    for instances, window in zip(tiles, torch.tensor(windows), strict=True):
        rows = _convert_to_rows(instances)
        rows[:, :4] += window[:2].repeat(2)
        is_inner_edge = torch.cat([window[:2] > 0, window[2:] < image_size_wh])
        is_cut = ((rows[:, :4] - window).abs() < margin) & is_inner_edge  # (K, 4)
        # A cut box that ends inside the overlap is seen at least as well by the adjacent tile.
        is_in_overlap = (rows[:, 2:4] - rows[:, :2]).repeat(1, 2) < slicing.overlap - 2 * margin
        whole_rows.append(rows[~is_cut.any(dim=1)])
        fragment_rows.append(rows[is_cut.any(dim=1) & ~(is_cut & is_in_overlap).any(dim=1)])
    if whole_image is not None:
        rows = _convert_to_rows(whole_image)
        whole_rows.append(rows[(rows[:, 2:4] - rows[:, :2]).amax(dim=1) > slicing.overlap])
    rows = _apply_nms(torch.cat(whole_rows))
    rows = _apply_nms(torch.cat([rows, _join_fragments(torch.cat(fragment_rows), rows)]))
    return Instances(
        image_size, pred_boxes=Boxes(rows[:, :4]), scores=rows[:, 4], pred_classes=rows[:, 5].long()
    )


def _convert_to_rows(instances: Instances) -> Tensor:
    return torch.column_stack(
        [instances.pred_boxes.tensor, instances.scores, instances.pred_classes]
    ).float()


def _apply_nms(rows: Tensor) -> Tensor:
    return rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], _NMS_THRESHOLD)]


def _join_fragments(fragments: Tensor, whole_rows: Tensor) -> Tensor:
    """Drop the fragments of whole detections, and unite the others that belong to one object."""
    joined = fragments[:0]
    for fragment in fragments[fragments[:, 4].argsort(descending=True)[:_MAX_FRAGMENTS]]:
        candidates = whole_rows[
            (whole_rows[:, 5] == fragment[5]) & (whole_rows[:, 4] >= _MIN_SCORE_RATIO * fragment[4])
        ]
        if (
            pairwise_ioa(Boxes(candidates[:, :4]), Boxes(fragment[None, :4])) > _MIN_COVERAGE
        ).any():
            continue
        # Parts of one object intersect, and have nearly the same extent along the cut.
        common = joined[:, 2:4].minimum(fragment[2:4]) - joined[:, :2].maximum(fragment[:2])
        extents = (joined[:, 2:4] - joined[:, :2]).minimum(fragment[2:4] - fragment[:2])
        is_same = (common > 0).all(dim=1) & (common > _MIN_COVERAGE * extents).any(dim=1)
        is_same &= joined[:, 5] == fragment[5]
        if not is_same.any():
            joined = torch.cat([joined, fragment[None]])
        elif (target := joined[int(is_same.nonzero()[0])])[4] * _MIN_SCORE_RATIO <= fragment[4]:
            target[:2], target[2:4] = (
                target[:2].minimum(fragment[:2]),
                target[2:4].maximum(fragment[2:4]),
            )
    return joined


def _merge_proposals(
    tiles: list[Instances], origins: list[tuple[int, int]], image_size: tuple[int, int]
) -> Instances:
    pairs = zip(tiles, origins, strict=False)
    boxes = torch.cat([x.proposal_boxes.tensor + torch.tensor(origin * 2) for x, origin in pairs])
    logits = torch.cat([x.objectness_logits for x in tiles]).float()
    order = logits.argsort(descending=True)
    return Instances(
        image_size, proposal_boxes=Boxes(boxes[order]), objectness_logits=logits[order]
    )
