"""Running a trained model on images in memory."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from detectron2.data import MetadataCatalog
from detectron2.data import transforms as T

from ..config.settings import Setting, Settings
from ..modeling import RCNNWithProposals
from ..run_directory import Run
from ..utils.files import PathLike
from .acceleration import accelerate
from .base_predictor import BasePredictor
from .filtering import Threshold
from .mixed_precision import cast_weights_to_half
from .model_outputs import outputs_instances, outputs_proposals
from .slicing import GPU_BATCH_SIZE


class Predictor(BasePredictor):
    """Loads a run directory, with a YAML or lazy config, and detects objects in images.

    Args:
        run: the run directory.
        overrides: config overrides, as in `erpn train`.
        threshold: the minimum score; scores by class name; or "best" or "per-class", the
            thresholds with the best F1 on validation images. None: the config's.
        precision: instead, use the lowest threshold with this precision on validation images.
        agnostic_nms: of overlapping detections, keep only the best, whatever their classes.
        device: by default a GPU, if there is one.
        trust: allow a lazy config to call any `_target_`. Otherwise no code in `run` is executed.
        compile: run through `torch.compile`, and on a GPU as CUDA graphs.

    Attributes:
        model: the accelerated model.
    """

    def __init__(
        self,
        run: PathLike,
        overrides: Sequence[Any] = (),
        *,
        threshold: Threshold | None = None,
        precision: float | None = None,
        agnostic_nms: bool = False,
        device: str | None = None,
        trust: bool = False,
        compile: bool | None = None,
    ) -> None:
        self.run = Run.open(run)
        self.config = config = self.run.load_config(overrides, device, trust, compile)
        self.classes = self.run.classes or self._infer_class_names()
        self.category_ids = self.run.category_ids or range(1, len(self.classes) + 1)
        self.thresholds, self.slicing = self.run.thresholds, config.slicing
        self.detection_filter = self._build_filter(threshold, precision, agnostic_nms)
        if self.detection_filter and self.detection_filter.class_thresholds:
            lowest = min(config.score_threshold or 0.0, *self.detection_filter.class_thresholds)
            config.set_default(Settings.score_threshold, float(lowest))
        is_cuda = self._pins_memory = torch.device(config.device).type == "cuda"
        self._uses_autocast = is_cuda and bool(config.amp_enabled)
        self.model: Any = self._load_model()
        if hasattr(self.model, "roi_heads") and not outputs_proposals(self.model):
            raise ValueError(f"{run} is a Fast R-CNN model, which needs precomputed proposals.")
        self.has_instances, self.has_proposals = (
            outputs_instances(self.model),
            outputs_proposals(self.model),
        )
        self.prefers_proposals = self.run.proposals_only
        self.batch_size = GPU_BATCH_SIZE if is_cuda else 1
        self._augmentations = T.AugmentationList(config.build_test_augmentations())
        self._image_format = config.image_format

    def get_setting(self, setting: Setting[Any]) -> Any:
        return self.config.get_value(setting)

    def copy_unless_fixed(self, values: Mapping[Setting[Any], Any]) -> Self | None:
        if values.keys() & self.config.explicit_settings:
            return None
        predictor = copy.copy(self)
        predictor.config = copy.deepcopy(self.config)
        for setting, value in values.items():
            predictor.config.set_value(setting, value)
        predictor.model = predictor._load_model()
        return predictor

    def _load_model(self) -> Any:
        model = accelerate(self.run.load_model(self.config))
        if self._uses_autocast:
            cast_weights_to_half(model)
        return model

    def _infer_class_names(self) -> list[str]:
        """Return the training set's class names if it is registered, or else the indices."""
        class_count, names = self.config.num_classes or 0, self.config.train_datasets or ()
        for name in [names] if isinstance(names, str) else names:
            if name in MetadataCatalog:
                classes = MetadataCatalog[name].get("thing_classes", [])
                if len(classes) == class_count:
                    return list(classes)
        return [str(index) for index in range(class_count)]

    def _run_model(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        with torch.autocast("cuda") if self._uses_autocast else contextlib.nullcontext():
            if type(self.model) is RCNNWithProposals:  # one transfer for the whole batch
                return self.model.predict(batch, torch.device("cpu"))
            return [{k: v.to("cpu") for k, v in output.items()} for output in self.model(batch)]
