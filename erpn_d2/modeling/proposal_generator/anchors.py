"""Interspersed anchors: adjacent positions have different shapes, which repeat in 2x2 windows.

The four cells of a window are indexed in row-major order.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ANCHOR_GENERATOR_REGISTRY
from detectron2.structures import Boxes
from torch import Tensor

from ...config import DEFAULTS, to_kwargs
from ...data.box_sizes import TrainingBoxSizes
from ...utils.checks import check_int_range, check_range
from ..fitted_state import FittedState
from .anchor_shapes import cluster_shapes, generate_default_shapes
from .box_monitor import BoxMonitor

CELL_COUNT = 4

logger = logging.getLogger("detectron2.erpn")


def get_cell_indices(height: int, width: int, device: torch.device) -> Tensor:
    """Return the (height, width) index of each position's cell within its 2x2 window."""
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    return rows[:, None] % 2 * 2 + columns % 2


class InterspersedAnchors(FittedState):
    """Base class that tiles the shapes of `get_window_shapes` over the feature maps."""

    box_dim = 4
    strides: list[int]
    num_anchors: list[int]

    def get_window_shapes(self, image_sizes_wh: Tensor) -> Tensor:
        """Return (N or 1, L, 4, A, 2) anchor widths and heights for (N, 2) image sizes."""
        raise NotImplementedError

    def prepare_for_training(self) -> None:
        """Hook that runs before each training iteration."""

    def observe_boxes(self, gt_boxes: Tensor) -> None:
        """Hook that receives each training batch's targets, as in `ERPN.begin_step`."""

    def generate_anchors(self, features: list[Tensor], image_sizes_wh: Tensor) -> list[Tensor]:
        """
        Args:
            features: an (N, C, H, W) feature map per level.
            image_sizes_wh: (N, 2) image sizes before padding.
        Returns:
            (N or 1, H * W * A, 4) boxes per level, centered on their positions.
        """
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.prepare_for_training()
        shapes, device = self.get_window_shapes(image_sizes_wh), image_sizes_wh.device
        anchors = []
        for level, (feature_map, stride) in enumerate(zip(features, self.strides, strict=True)):
            height, width = feature_map.shape[-2:]
            x = (torch.arange(width, device=device) + 0.5) * stride
            y = (torch.arange(height, device=device) + 0.5) * stride
            centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)[:, :, None]
            half_sizes = shapes[:, level, get_cell_indices(height, width, device)] / 2
            boxes = torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)
            anchors.append(boxes.flatten(1, 3))  # from (N, H, W, A, 4)
        return anchors

    def forward(self, features: list[Tensor]) -> list[Boxes]:
        """Detectron2's interface. It passes no image sizes, so the padded size is used."""
        height, width = features[0].shape[-2:]
        size_wh = torch.tensor([[width, height]], device=features[0].device)
        anchors = self.generate_anchors(features, size_wh * float(self.strides[0]))
        return [Boxes(level_anchors[0]) for level_anchors in anchors]


@ANCHOR_GENERATOR_REGISTRY.register()
class InterspersedAnchorGenerator(InterspersedAnchors):
    """The paper's anchors: two sets of scales on a checkerboard, in each image's aspect ratio.

    Args:
        strides: stride of each level.
        scales: two lists of equal length, with the square roots of the anchor areas in pixels.
        reference_size: short edge at which `scales` apply; anchors are proportional to it.
    """

    scales: Tensor  # (L, 4, A), as fractions of the image's short edge
    config_buffer_names = ("scales",)

    @configurable
    def __init__(
        self,
        *,
        strides: Sequence[int],
        scales: Sequence[Sequence[float]] = DEFAULTS.ERPN.SCALED_ANCHORS.SCALES,
        reference_size: float = DEFAULTS.ERPN.SCALED_ANCHORS.REFERENCE_SIZE,
    ) -> None:
        key = "MODEL.ERPN.SCALED_ANCHORS"
        super().__init__(f"MODEL.ANCHOR_GENERATOR.NAME and {key}")
        lengths = [len(group) if isinstance(group, Sequence) else 0 for group in scales]
        if len(lengths) != 2 or lengths[0] != lengths[1] or not lengths[0]:
            raise ValueError(f"{key}.SCALES must be two lists of equal length, got {scales}")
        even_scales, odd_scales = map(list, scales)
        for scale in even_scales + odd_scales:
            check_range(f"{key}.SCALES", scale, 0, above=True)
        check_range(f"{key}.REFERENCE_SIZE", reference_size, 0, above=True)
        self.strides = list(strides)
        self.num_anchors = [len(even_scales)] * len(strides)
        # The scales of each level are proportional to its stride.
        stride_ratios = torch.tensor(self.strides)[:, None, None] / self.strides[0]
        cell_scales = torch.tensor([even_scales, odd_scales, odd_scales, even_scales])
        self.register_buffer("scales", cell_scales * stride_ratios / reference_size)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        strides = [shape.stride for shape in input_shape]
        return {"strides": strides, **to_kwargs(cfg.MODEL.ERPN.SCALED_ANCHORS)}

    def get_window_shapes(self, image_sizes_wh: Tensor) -> Tensor:
        unit_shapes = image_sizes_wh / image_sizes_wh.prod(dim=1, keepdim=True).sqrt()
        short_edges = image_sizes_wh.amin(dim=1, keepdim=True)
        return self.scales[None, ..., None] * (unit_shapes * short_edges)[:, None, None, None]


@ANCHOR_GENERATOR_REGISTRY.register()
class FittedAnchorGenerator(InterspersedAnchors):
    """Anchors clustered from the training boxes at the first iteration, and then checkpointed.

    Under `ERPN`, they are refitted to the first batches if those contradict `box_sizes`.

    Args:
        strides: stride of each level.
        box_sizes: returns the (K, 2) widths and heights of the training boxes, in input pixels.
            If None, the default shapes are used.
        per_position: anchors per position; a window has four times as many shapes.
    """

    shapes: Tensor  # (L, 4, A, 2)
    fitted: Tensor

    @configurable
    def __init__(
        self,
        *,
        strides: Sequence[int],
        box_sizes: Callable[[], Tensor] | None = None,
        per_position: int = DEFAULTS.ERPN.FITTED_ANCHORS.PER_POSITION,
    ) -> None:
        super().__init__("MODEL.ANCHOR_GENERATOR.NAME and MODEL.ERPN.FITTED_ANCHORS")
        check_int_range("MODEL.ERPN.FITTED_ANCHORS.PER_POSITION", per_position, 1, 64)
        self.strides = list(strides)
        self.num_anchors = [per_position] * len(strides)
        self.box_sizes = box_sizes
        self._is_prepared = False
        self._monitor: BoxMonitor | None = None
        default_shapes = generate_default_shapes(self._shape_count)
        self.register_buffer("shapes", self._distribute_shapes(default_shapes))
        self.register_buffer("fitted", torch.tensor(False))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        return {
            "strides": [shape.stride for shape in input_shape],
            "box_sizes": TrainingBoxSizes(cfg),
            **to_kwargs(cfg.MODEL.ERPN.FITTED_ANCHORS),
        }

    @property
    def _shape_count(self) -> int:
        return CELL_COUNT * sum(self.num_anchors)

    def _distribute_shapes(self, shapes: Tensor) -> Tensor:
        """Assign shapes to cells round-robin by area, so that each cell spans the size range."""
        shapes = shapes[shapes.prod(dim=1).argsort(stable=True)]
        return shapes.view(len(self.strides), -1, CELL_COUNT, 2).transpose(1, 2).contiguous()

    def fit(self, box_sizes: Tensor) -> None:
        """Fit the shapes to (K, 2) box widths and heights. The result is deterministic."""
        self._monitor = None  # the caller's boxes take precedence over the batches'
        self._fit_shapes(box_sizes)

    def _fit_shapes(self, box_sizes: Tensor) -> None:
        # Anchors narrower than the stride would leave gaps in which a tiny box overlaps none.
        box_sizes = box_sizes.float().cpu().clamp(min=self.strides[0])
        self.shapes.copy_(self._distribute_shapes(cluster_shapes(box_sizes, self._shape_count)))
        self.fitted.fill_(True)
        self.is_newly_loaded = False
        logger.info("Fitted %d anchor shapes to %d boxes.", self._shape_count, len(box_sizes))

    def prepare_for_training(self) -> None:
        if self._is_prepared and not self.is_newly_loaded:  # reading `fitted` would synchronize
            return
        self._is_prepared = True
        if (not self.detect_fine_tuning_start() and self.fitted) or self.box_sizes is None:
            return
        box_sizes = self.box_sizes()
        if len(box_sizes):
            self.fit(box_sizes)
        self.fitted.fill_(True)  # a resumed run must keep the shapes that its head is trained on
        self._monitor = BoxMonitor(box_sizes)

    def observe_boxes(self, gt_boxes: Tensor) -> None:
        if self._monitor is None:
            return
        if (box_sizes := self._monitor.add_batch(gt_boxes)) is not None:
            self._fit_shapes(box_sizes)
        if self._monitor.is_finished():
            self._monitor = None

    def get_window_shapes(self, image_sizes_wh: Tensor) -> Tensor:
        return self.shapes[None]
