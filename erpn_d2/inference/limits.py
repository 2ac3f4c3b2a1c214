"""Keeping a model's score threshold and top-k limits from cutting off requested detections."""

from collections.abc import Sequence
from typing import Any

from ..config.settings import Setting, Settings
from .base_predictor import BasePredictor

_LIMITS: tuple[Setting[int | None], ...] = (
    Settings.detections_per_image,
    Settings.post_nms_topk_test,
    Settings.pre_nms_topk_test,
)
_GROWTH_FACTOR = 4
_MAX_LIMIT = 10_000
_MIN_OBJECT_SCORE = 0.25  # lower scores fill any limit, without showing that there are more objects


class UncappedPredictor:
    """Predicts down to `threshold`, and repeats a crowded image with higher limits.

    Settings that the user overrode are kept.
    """

    def __init__(self, predictor: BasePredictor, threshold: float) -> None:
        if threshold < (predictor.get_setting(Settings.score_threshold) or 0):
            predictor = (
                predictor.copy_unless_fixed({Settings.score_threshold: threshold}) or predictor
            )
        self.model_threshold = predictor.get_setting(Settings.score_threshold) or 0
        self._threshold, self._predictors = threshold, [predictor]  # by ascending limits

    def predict_batch(self, inputs: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], bool]]:
        """Return each image's output, and whether the limits may still have cut it off."""
        outputs = self._predictors[0].predict_batch(inputs)
        if not self._predictors[0].has_instances:
            return [(output, False) for output in outputs]
        return [self._complete_output(*pair) for pair in zip(inputs, outputs, strict=True)]

    def _complete_output(
        self, model_input: dict[str, Any], output: dict[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        level = 0
        while is_crowded := self._is_crowded(level, output):
            if level + 1 == len(self._predictors) and not self._add_predictor():
                break
            level += 1
            (output,) = self._predictors[level].predict_batch([model_input])
        limit = self._predictors[level].get_setting(Settings.detections_per_image) or 0
        return output, is_crowded or 0 < limit <= self._count_detections(output, self._threshold)

    def _is_crowded(self, level: int, output: dict[str, Any]) -> bool:
        """Recall falls once there are fewer than two proposals per object."""
        get_setting = self._predictors[level].get_setting
        count = self._count_detections(output, max(self._threshold, _MIN_OBJECT_SCORE))
        proposal_limit = get_setting(Settings.post_nms_topk_test) if "proposals" in output else 0
        detection_limit = get_setting(Settings.detections_per_image)
        return 0 < (detection_limit or 0) <= count or 0 < (proposal_limit or 0) <= 2 * count

    def _add_predictor(self) -> bool:
        """Return False if the limits cannot grow."""
        last = self._predictors[-1]
        limits: dict[Setting[Any], int] = {
            s: _GROWTH_FACTOR * (last.get_setting(s) or 0) for s in _LIMITS
        }
        limits = {setting: limit for setting, limit in limits.items() if limit > 0}
        if min(limits.values()) > _MAX_LIMIT or not (predictor := last.copy_unless_fixed(limits)):
            return False
        self._predictors.append(predictor)
        return True

    def _count_detections(self, output: dict[str, Any], threshold: float) -> int:
        """Count those of the image or, if it is sliced, of its fullest tile."""
        instances, slicing = output["instances"], self._predictors[0].slicing
        centers = instances.pred_boxes[instances.scores >= threshold].get_centers().numpy()
        return (
            slicing.count_points_per_tile(centers, *instances.image_size[::-1])
            if slicing
            else len(centers)
        )
