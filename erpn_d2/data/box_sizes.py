"""Box sizes and scale factors after Detectron2's `ResizeShortestEdge`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from PIL import Image
from torch import Tensor

logger = logging.getLogger("detectron2.erpn")


class TrainingBoxSizes:
    """Callable that returns the sizes of the training boxes after `ResizeShortestEdge`.

    The datasets are loaded only on call, because a model is also built on machines without them.

    Args:
        names: names of the training datasets.
        short_edges: target lengths of the short edge, assigned to the images cyclically.
            0 disables resizing.
        max_size: maximum length of the long edge.
    """

    @configurable
    def __init__(
        self, *, names: str | Sequence[str], short_edges: int | Sequence[int], max_size: int
    ) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.short_edges = [short_edges] if isinstance(short_edges, int) else list(short_edges)
        self.max_size = max_size

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "names": cfg.DATASETS.TRAIN,
            "short_edges": cfg.INPUT.MIN_SIZE_TRAIN,
            "max_size": cfg.INPUT.MAX_SIZE_TRAIN,
        }

    def __call__(self) -> Tensor:
        """Return the (K, 2) widths and heights of the non-empty, non-crowd boxes."""
        records = self._load_records()
        box_sizes = []
        for record, scale in zip(records, self._compute_scales(records), strict=True):
            for annotation in record.get("annotations", []):
                box = BoxMode.convert(
                    list(annotation["bbox"]), annotation["bbox_mode"], BoxMode.XYWH_ABS
                )
                if min(box[2:]) > 0 and not annotation.get("iscrowd"):
                    box_sizes.append((box[2] * scale, box[3] * scale))
        return torch.tensor(box_sizes, dtype=torch.float32, device="cpu").view(-1, 2)

    def _load_records(self) -> list[dict[str, Any]]:
        try:
            return [record for name in self.names for record in DatasetCatalog.get(name)]
        except (KeyError, FileNotFoundError) as error:
            # Detectron2's data loader would already have raised, so a custom loader is in use.
            logger.warning("Cannot read the training datasets %s: %.200s", self.names, error)
            return []

    def _compute_scales(self, records: list[dict[str, Any]]) -> list[float]:
        short_edges = [self.short_edges[i % len(self.short_edges)] for i in range(len(records))]
        # Without resizing the scale is 1 for any image size, so the file is not opened.
        image_sizes = [
            _get_image_size(record) if short_edge else (1, 1)
            for record, short_edge in zip(records, short_edges, strict=True)
        ]
        return compute_resize_scales(
            np.reshape(image_sizes, (-1, 2)), np.array(short_edges), self.max_size
        ).tolist()


def _get_image_size(record: dict[str, Any]) -> tuple[int, int]:
    if "width" in record and "height" in record:
        return record["width"], record["height"]
    with Image.open(PathManager.get_local_path(record["file_name"])) as image:
        return image.size


def compute_resize_scales(
    image_sizes: np.ndarray, short_edge: int | np.ndarray | None, max_size: float | None
) -> np.ndarray:
    """Compute the factor by which `ResizeShortestEdge` scales each image.

    Args:
        image_sizes: (K, 2) widths and heights.
        short_edge: target length of the short edge, for all images or (K,); 0 or None: no resizing.
        max_size: limit on the long edge; None: no limit.
    Returns:
        (K,) scale factors.
    """
    short_edges = np.asarray(0 if short_edge is None else short_edge)
    scales = np.minimum(
        short_edges / image_sizes.min(axis=1), (max_size or np.inf) / image_sizes.max(axis=1)
    )
    return np.where(short_edges > 0, scales, 1.0)
