"""Running a trained model on files, with reading and writing in background threads."""

import itertools
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances

from ..data import read_image
from ..report import draw_detections
from ..utils.checks import check_int_range
from ..utils.files import PathLike, check_output_directory
from ..utils.locking import lock_output
from ..utils.observer import NULL_OBSERVER, Observer
from ..utils.signals import handle_interrupts
from ..utils.text import format_examples
from .base_predictor import BasePredictor
from .coco_writer import COCOWriter
from .filtering import DetectionFilter, Threshold, resolve_thresholds
from .label_writers import LabelWriter
from .limits import UncappedPredictor
from .media import Frame, MediaFile, VisualizationWriter, find_media_files

_MAX_DRAWN_PROPOSALS = 20

type _PreprocessedFrame = tuple[Frame, dict[str, Any]]  # with the model's input


@dataclass
class PredictionSummary:
    """The result of `predict`."""

    frame_count: int = 0
    detection_count: int = 0
    class_thresholds: list[float] = field(default_factory=list)
    seconds: float = 0.0
    read_errors: list[str] = field(default_factory=list)  # one message for each skipped file
    truncated_files: list[str] = field(default_factory=list)  # cut off by the detection limit
    json_paths: list[Path] = field(default_factory=list)


@lock_output
def predict(
    predictor: BasePredictor,
    inputs: Sequence[PathLike],
    output: PathLike,
    *,
    threshold: Threshold | None = None,
    proposals: bool = False,
    pictures: bool = True,
    labels: str | None = None,
    frame_stride: int = 1,
    observer: Observer = NULL_OBSERVER,
) -> PredictionSummary:
    """Write COCO JSON and visualizations, as `erpn predict` does. An interruption keeps the output.

    Args:
        inputs: images, videos, or directories of them. An unreadable file is skipped.
        output: a new or empty directory.
        threshold: as in `Predictor`. By default the predictor's, or else "best".
        proposals: also write `proposals.json`, and draw the top proposals instead of detections.
        pictures: write the visualizations.
        labels: "yolo" or "voc", to also write a label file for each single image.
        frame_stride: process only every n-th frame of a video.
    """
    check_int_range("frame_stride", frame_stride)
    if proposals:
        predictor.check_has_proposals()
    base_filter = predictor.detection_filter or DetectionFilter(None)
    thresholds = base_filter.class_thresholds
    if threshold is not None or thresholds is None:
        thresholds = resolve_thresholds(threshold, None, predictor.classes, predictor.thresholds)
    min_threshold = min(thresholds, default=1)
    output_directory = Path(output).expanduser()
    check_output_directory(output_directory)
    files = find_media_files(inputs, observer, frame_stride)
    if labels and (with_frames := [str(file.path) for file in files if file.has_frames]):
        raise ValueError(f"Label files are for single images, got {format_examples(with_frames)}.")
    uncapped = UncappedPredictor(predictor, min_threshold)
    if min_threshold < uncapped.model_threshold:
        observer.note(
            f"The model's own threshold excludes scores below {uncapped.model_threshold}."
        )
    total_count, start_time = sum(file.frame_count for file in files), time.perf_counter()
    collector = _OutputCollector(
        predictor,
        output_directory,
        DetectionFilter(thresholds, base_filter.agnostic_nms),
        proposals,
        pictures,
        labels,
    )
    summary, batch_size = collector.summary, predictor.batch_size
    observer.progress("Predicting", 0, total_count)

    thread_count = min(batch_size, os.cpu_count() or 1)  # batches imply a GPU, so idle cores
    try:
        with (
            handle_interrupts(signal.default_int_handler),
            ThreadPoolExecutor(thread_count) as read_pool,
            closing(VisualizationWriter(output_directory, thread_count)) as writer,
        ):
            reads = _submit_reads(files, predictor, read_pool, summary.read_errors)
            frames = _iter_results(_prefetch(reads, 2 * batch_size), summary.read_errors)

            def submit_writes() -> Iterator[Future[None]]:
                for batch in itertools.batched(frames, batch_size):
                    outputs = uncapped.predict_batch([model_input for _, model_input in batch])
                    for (frame, _), (model_output, is_truncated) in zip(
                        batch, outputs, strict=True
                    ):
                        draw = collector.add_frame(frame, model_output, is_truncated)
                        if pictures:
                            yield writer.submit(frame, draw)
                    completed_count = summary.frame_count + len(summary.read_errors)
                    observer.progress("Predicting", min(completed_count, total_count), total_count)

            for write in _prefetch(submit_writes(), 2 * batch_size):
                write.result()
    finally:
        with handle_interrupts(lambda *_: None):
            collector.write_json_files()
    if summary.truncated_files:
        observer.note(
            "The detection limit may have cut off the results of "
            f"{format_examples(summary.truncated_files)}. "
            "Increase the model's limits on detections and proposals with --set."
        )
    summary.seconds = time.perf_counter() - start_time
    return summary


def _submit_reads(
    files: list[MediaFile], predictor: BasePredictor, pool: ThreadPoolExecutor, errors: list[str]
) -> Iterator[Future[_PreprocessedFrame]]:
    def preprocess(file: MediaFile, index: int, image_rgb: np.ndarray | None) -> _PreprocessedFrame:
        image_rgb = read_image(file.path) if image_rgb is None else image_rgb
        return Frame(file, index, image_rgb), predictor.preprocess_image(image_rgb)

    for file in files:
        try:
            # Frames must be decoded in order; a single image is decoded in the pool.
            for index, image_rgb in file.read_frames() if file.has_frames else [(0, None)]:
                yield pool.submit(preprocess, file, index, image_rgb)
        except ValueError as error:
            errors.append(str(error))


def _prefetch[T](futures: Iterable[Future[T]], count: int) -> Iterator[Future[T]]:
    """Yield `futures` while `count` later ones are pending, which bounds the memory."""
    pending: deque[Future[T]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


def _iter_results[T](futures: Iterable[Future[T]], errors: list[str]) -> Iterator[T]:
    for future in futures:
        try:
            yield future.result()
        except (OSError, ValueError) as error:
            errors.append(str(error))


class _OutputCollector:
    """Routes the model's outputs to `detections.json`, `proposals.json` and the visualizations."""

    def __init__(
        self,
        predictor: BasePredictor,
        output_directory: Path,
        detection_filter: DetectionFilter,
        writes_proposals: bool,
        writes_visualizations: bool,
        label_format: str | None,
    ) -> None:
        self.summary = PredictionSummary(class_thresholds=detection_filter.class_thresholds or [])
        self._filter, self._classes = detection_filter, predictor.classes
        self._writes_visualizations = writes_visualizations
        self._detection_writer = self._proposal_writer = self._label_writer = None
        if predictor.has_instances:
            path = output_directory / "detections.json"
            self._detection_writer = COCOWriter(path, predictor.category_ids, self._classes)
            if label_format:
                self._label_writer = LabelWriter(
                    output_directory / "labels", label_format, self._classes
                )
        if writes_proposals or predictor.prefers_proposals or not self._detection_writer:
            self._proposal_writer = COCOWriter(output_directory / "proposals.json", [1], ["object"])

    def add_frame(
        self, frame: Frame, output: dict[str, Instances], is_truncated: bool
    ) -> Callable[[], np.ndarray]:
        """Record a frame's output, and return a function that draws its visualization."""
        height, width = frame.image_rgb.shape[:2]
        image_fields = {"file_name": str(frame.file.path), "width": width, "height": height}
        if frame.file.has_frames:
            image_fields["frame"] = frame.index
        if is_truncated:
            image_fields["truncated"] = True
            self.summary.truncated_files.append(str(frame.file.path))
        if self._writes_visualizations:
            image_fields["picture"] = frame.file.get_visualization_path(frame.index).as_posix()
        self.summary.frame_count += 1

        if self._detection_writer:
            drawn = self._filter(output["instances"])
            if self._label_writer:
                self._label_writer.write(frame.file.visualization_path, frame.file.path.name, drawn)
            self._detection_writer.add_image(image_fields, drawn)
            self.summary.detection_count += len(drawn)
            pairs = zip(drawn.pred_classes.tolist(), drawn.scores.tolist(), strict=True)
            labels = [f"{self._classes[index]} {score:.0%}" for index, score in pairs]
        if self._proposal_writer:
            proposals = _convert_proposals_to_detections(output["proposals"])
            self._proposal_writer.add_image(image_fields, proposals)
            drawn = proposals[:_MAX_DRAWN_PROPOSALS]
            labels = [f"{score:.0%}" for score in drawn.scores.tolist()]
        boxes, classes = drawn.pred_boxes.tensor.numpy(), drawn.pred_classes.numpy()
        masks, keypoints = map(drawn.get_fields().get, ("pred_masks", "pred_keypoints"))
        return partial(draw_detections, frame.image_rgb, boxes, labels, classes, masks, keypoints)

    def write_json_files(self) -> None:
        for writer in filter(None, [self._detection_writer, self._proposal_writer]):
            writer.write()
            self.summary.json_paths.append(writer.path)


def _convert_proposals_to_detections(proposals: Instances) -> Instances:
    scores = proposals.objectness_logits.sigmoid()
    return Instances(
        proposals.image_size,
        pred_boxes=proposals.proposal_boxes,
        scores=scores,
        pred_classes=scores.new_zeros(len(scores)).long(),
    )
