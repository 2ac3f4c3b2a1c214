"""Typed settings, each of which maps to one key in a YAML config and one in a lazy config."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, overload

# An int, or the sizes that `ResizeShortestEdge` samples from.
type EdgeLengths = int | tuple[int, ...]

_TRAIN_MAPPER = "dataloader.train.mapper"
_TRAIN_RESIZE = f"{_TRAIN_MAPPER}.augmentations.0"
_TEST_RESIZE = "dataloader.test.mapper.augmentations.0"
_RPN = "model.proposal_generator"


@dataclass(frozen=True)
class Setting[T]:
    """A descriptor. `config.max_iter` is the value, and `Settings.max_iter` the setting itself."""

    yacs_key: str | None
    lazy_key: str | None

    @overload
    def __get__(self, config: None, owner: type) -> Self: ...
    @overload
    def __get__(self, config: "Settings", owner: type) -> T: ...
    def __get__(self, config: "Settings | None", owner: type) -> Any:
        return self if config is None else config.get_value(self)

    def __set__(self, config: "Settings", value: T) -> None:
        config.set_value(self, value)


class Settings(ABC):
    """The settings that the engine reads and writes.

    A setting whose key the config lacks reads as None, and assigning to it has no effect.
    """

    __slots__ = ()  # assigning to a misspelled setting raises AttributeError

    device = Setting[str]("MODEL.DEVICE", "train.device")
    seed = Setting[int]("SEED", "train.seed")
    weights = Setting[str | None]("MODEL.WEIGHTS", "train.init_checkpoint")
    output_directory = Setting[str]("OUTPUT_DIR", "train.output_dir")
    compile = Setting[bool | None]("MODEL.ERPN.COMPILE", "model.compile")
    amp_enabled = Setting[bool | None]("SOLVER.AMP.ENABLED", "train.amp.enabled")
    cudnn_benchmark = Setting[bool | None]("CUDNN_BENCHMARK", "train.cudnn_benchmark")
    ddp_options = Setting[Mapping[str, Any] | None](None, "train.ddp")

    train_datasets = Setting[str | tuple[str, ...]](
        "DATASETS.TRAIN", "dataloader.train.dataset.names"
    )
    test_datasets = Setting[str | tuple[str, ...]]("DATASETS.TEST", "dataloader.test.dataset.names")
    train_worker_count = Setting[int | None](
        "DATALOADER.NUM_WORKERS", "dataloader.train.num_workers"
    )
    filter_empty = Setting[bool | None](
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS", "dataloader.train.dataset.filter_empty"
    )
    test_worker_count = Setting[int | None](None, "dataloader.test.num_workers")

    max_iter = Setting[int]("SOLVER.MAX_ITER", "train.max_iter")
    batch_size = Setting[int]("SOLVER.IMS_PER_BATCH", "dataloader.train.total_batch_size")
    learning_rate = Setting[float]("SOLVER.BASE_LR", "optimizer.lr")
    # "" stands for Detectron2's SGD, where the config names no optimizer.
    optimizer = Setting[str]("SOLVER.OPTIMIZER", "optimizer")
    momentum = Setting[float | None]("SOLVER.MOMENTUM", "optimizer.momentum")
    nesterov = Setting[bool | None]("SOLVER.NESTEROV", None)
    weight_decay = Setting[float | None]("SOLVER.WEIGHT_DECAY", "optimizer.weight_decay")
    backbone_multiplier = Setting[float | None](
        "SOLVER.BACKBONE_MULTIPLIER", "optimizer.params.backbone_multiplier"
    )
    weight_averaging = Setting[float | None]("SOLVER.WEIGHT_AVERAGING", "train.weight_averaging")
    keep_best = Setting[bool | None]("SOLVER.KEEP_BEST", "train.keep_best")
    lr_schedule = Setting[str | None]("SOLVER.LR_SCHEDULER_NAME", "lr_multiplier.scheduler")
    # These two are fractions of `max_iter`, whatever unit the config stores.
    warmup_fraction = Setting[float | None]("SOLVER.WARMUP_ITERS", "lr_multiplier.warmup_length")
    milestone_fractions = Setting[tuple[float, ...] | None](
        "SOLVER.STEPS", "lr_multiplier.scheduler.milestones"
    )
    checkpoint_period = Setting[int | None]("SOLVER.CHECKPOINT_PERIOD", "train.checkpointer.period")
    eval_period = Setting[int | None]("TEST.EVAL_PERIOD", "train.eval_period")
    precise_bn_enabled = Setting[bool | None]("TEST.PRECISE_BN.ENABLED", None)
    precise_bn_iterations = Setting[int | None]("TEST.PRECISE_BN.NUM_ITER", None)

    image_format = Setting[str]("INPUT.FORMAT", "dataloader.test.mapper.image_format")
    min_size_train = Setting[EdgeLengths | None](
        "INPUT.MIN_SIZE_TRAIN", f"{_TRAIN_RESIZE}.short_edge_length"
    )
    min_size_train_sampling = Setting[str | None](
        "INPUT.MIN_SIZE_TRAIN_SAMPLING", f"{_TRAIN_RESIZE}.sample_style"
    )
    max_size_train = Setting[int | None]("INPUT.MAX_SIZE_TRAIN", f"{_TRAIN_RESIZE}.max_size")
    jitter = Setting[bool | None]("INPUT.JITTER", "train.jitter")
    min_size_test = Setting[EdgeLengths | None](
        "INPUT.MIN_SIZE_TEST", f"{_TEST_RESIZE}.short_edge_length"
    )
    max_size_test = Setting[int | None]("INPUT.MAX_SIZE_TEST", f"{_TEST_RESIZE}.max_size")

    backbone_name = Setting[str | None]("MODEL.BACKBONE.NAME", None)
    bottom_up_name = Setting[str | None]("MODEL.DFPN.TRUNK", "model.backbone.bottom_up._target_")
    bottom_up_gradient = Setting[float | None]("MODEL.DFPN.TRUNK_GRADIENT", None)
    roi_heads_name = Setting[str | None]("MODEL.ROI_HEADS.NAME", "model.roi_heads._target_")
    pooler_resolution = Setting[int | None]("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", None)
    roi_iou_thresholds = Setting[tuple[float, ...] | None]("MODEL.ROI_HEADS.IOU_THRESHOLDS", None)
    timm_name = Setting[str | None]("MODEL.TIMM.NAME", None)
    freeze_at = Setting[int | None](
        "MODEL.BACKBONE.FREEZE_AT", "model.backbone.bottom_up.freeze_at"
    )
    fuse_stride = Setting[int | None]("MODEL.DFPN.FUSE_STRIDE", None)
    out_stride = Setting[int | None]("MODEL.DFPN.OUT_STRIDE", None)
    num_classes = Setting[int | None]("MODEL.ROI_HEADS.NUM_CLASSES", "model.roi_heads.num_classes")
    mask_on = Setting[bool | None]("MODEL.MASK_ON", f"{_TRAIN_MAPPER}.use_instance_mask")
    mask_format = Setting[str | None]("INPUT.MASK_FORMAT", f"{_TRAIN_MAPPER}.instance_mask_format")
    keypoint_on = Setting[bool | None]("MODEL.KEYPOINT_ON", f"{_TRAIN_MAPPER}.use_keypoint")
    num_keypoints = Setting[int | None](
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", "model.roi_heads.keypoint_head.num_keypoints"
    )
    keypoint_sigmas = Setting[tuple[float, ...] | None](
        "TEST.KEYPOINT_OKS_SIGMAS", "dataloader.evaluator.kpt_oks_sigmas"
    )

    pre_nms_topk_train = Setting[int | None](
        "MODEL.RPN.PRE_NMS_TOPK_TRAIN", f"{_RPN}.pre_nms_topk.0"
    )
    pre_nms_topk_test = Setting[int | None]("MODEL.RPN.PRE_NMS_TOPK_TEST", f"{_RPN}.pre_nms_topk.1")
    post_nms_topk_train = Setting[int | None](
        "MODEL.RPN.POST_NMS_TOPK_TRAIN", f"{_RPN}.post_nms_topk.0"
    )
    post_nms_topk_test = Setting[int | None](
        "MODEL.RPN.POST_NMS_TOPK_TEST", f"{_RPN}.post_nms_topk.1"
    )
    score_threshold = Setting[float | None](
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "model.roi_heads.box_predictor.test_score_thresh"
    )
    detections_per_image = Setting[int | None](
        "TEST.DETECTIONS_PER_IMAGE", "model.roi_heads.box_predictor.test_topk_per_image"
    )

    @abstractmethod
    def get_value[T](self, setting: Setting[T]) -> T: ...

    @abstractmethod
    def set_value[T](self, setting: Setting[T], value: T) -> None: ...


ALL_SETTINGS: tuple[Setting[Any], ...] = tuple(
    value for value in vars(Settings).values() if isinstance(value, Setting)
)


def get_max_edge_length(lengths: EdgeLengths | None) -> int:
    """Return the largest length, or 0, which means no resizing in Detectron2."""
    return int(max(lengths, default=0) if isinstance(lengths, tuple) else lengths or 0)
