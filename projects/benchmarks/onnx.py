"""Compare the AP and the latency of an exported run, through the OpenCV example, with PyTorch's."""

import functools
import itertools
import logging
import statistics
from collections.abc import Callable
from typing import Any

import cv2
import onnxruntime
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances

from erpn_d2.comparison import time_interleaved
from erpn_d2.engine import Predictor
from erpn_d2.evaluation.bootstrap import Bootstrap
from erpn_d2.report import DetectionRecorder

from ..common import create_parser, format_table, register_splits
from ..onnx_example import detect

type Detector = Callable[[str], dict[str, Any]]  # from an image file to Detectron2's output

_ROUND_COUNT = 7


def run_exported_model(session: onnxruntime.InferenceSession, file_name: str) -> dict[str, Any]:
    image = cv2.imread(file_name)
    assert image is not None  # `register_dataset` has validated the file
    boxes, scores, classes = map(torch.tensor, detect(session, image))
    fields = {"pred_boxes": Boxes(boxes), "scores": scores, "pred_classes": classes}
    return {"instances": Instances(image.shape[:2], **fields)}


def compute_ap(detector: Detector, dataset_name: str) -> float:
    recorder = DetectionRecorder(dataset_name)
    for record in DatasetCatalog.get(dataset_name):
        recorder.process([record], [detector(record["file_name"])])
    recorder.evaluate()
    return Bootstrap({"model": recorder.matches}, resamples=1).interval("model", "AP").value


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory")
    parser.add_argument("model", help="the ONNX file that `erpn export` wrote for the run")
    parser.add_argument("data", help="a dataset")
    parser.add_argument("--split", default="test")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    (dataset_name,) = register_splits(args.data, args.split)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(args.model, options)
    detectors: dict[str, Detector] = {
        "PyTorch": Predictor(args.run, device="cpu"),
        "onnxruntime": functools.partial(run_exported_model, session),
    }
    file_names = itertools.cycle(record["file_name"] for record in DatasetCatalog.get(dataset_name))

    def detect_next_image(name: str) -> None:
        detectors[name](next(file_names))

    functions = {name: functools.partial(detect_next_image, name) for name in detectors}
    seconds = time_interleaved(functions, _ROUND_COUNT, torch.device("cpu"))
    rows = [
        [name, compute_ap(detector, dataset_name), 1e3 * statistics.median(seconds[name])]
        for name, detector in detectors.items()
    ]
    print(format_table(["Runtime", "AP", "From file to boxes, ms"], rows, precision=2))


if __name__ == "__main__":
    main()
