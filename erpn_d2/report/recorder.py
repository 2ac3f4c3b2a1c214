"""Recording the matches of an evaluation, for its report."""

import itertools
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..evaluation.detection_matcher import DetectionMatcher, ImageMatch
from ..evaluation.error_analysis import analyze_errors
from ..evaluation.miss_rate import summarize_miss_rates


class DetectionRecorder(DatasetEvaluator):
    """An evaluator that stores boxes and their matches, but no pixels, and returns no metrics.

    Run it together with the dataset's evaluators. After `evaluate()`, the main process has the
    per-image matches of all processes in `images`, and their concatenation in `matches`, and the
    `error_analysis` and `miss_rate` of results.json.

    Args:
        dataset_name: a registered dataset.
        max_detections: the same value as for `build_evaluator`.
    """

    def __init__(self, dataset_name: str, *, max_detections: int | None = None) -> None:
        self.matcher = DetectionMatcher(dataset_name, max_detections)
        self.reset()

    def reset(self) -> None:
        self._local_images: list[ImageMatch] = []
        self.images: list[ImageMatch] = []
        self.matches = self.matcher.collect_matches([])
        self.error_analysis: dict[str, Any] | None = None
        self.miss_rate: dict[str, Any] | None = None

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            self._local_images.append(self.matcher(record["image_id"], output))

    def evaluate(self) -> dict[str, Any]:
        self.images = list(itertools.chain(*comm.gather(self._local_images)))
        self.matches = self.matcher.collect_matches(self.images)
        if self.matches.has_detections and len(self.matches.gt_classes):
            images = sorted(self.images, key=lambda image: image.image_id)
            self.error_analysis = analyze_errors(self.matcher, images, self.matches)
            self.miss_rate = summarize_miss_rates(self.matches)
        return {}
