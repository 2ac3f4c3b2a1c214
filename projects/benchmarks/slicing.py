"""Compare a sliced run with SAHI on the same model. It needs `pip install sahi`."""

import logging
import time
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from erpn_d2.data import read_image
from erpn_d2.engine import Predictor
from erpn_d2.evaluation.bootstrap import Bootstrap
from erpn_d2.report import DetectionRecorder

from ..common import create_parser, format_table, register_splits


class SahiModel(DetectionModel):
    """The predictor's model, with its scale for a tile of up to `tile_size` pixels."""

    def __init__(self, predictor: Predictor, scale: float, tile_size: int) -> None:
        super().__init__(device="cpu", confidence_threshold=0, load_at_init=False)
        self._predictor, self._scale, self._tile_size = predictor, scale, tile_size

    @torch.no_grad()
    def perform_inference(self, image: np.ndarray) -> None:
        height, width = image.shape[:2]
        scale = self._scale * min(1, self._tile_size / max(height, width))
        resize = T.ResizeTransform(height, width, round(scale * height), round(scale * width))
        tensor = torch.tensor(resize.apply_image(image)).permute(2, 0, 1)
        (output,) = self._predictor.model([{"image": tensor, "height": height, "width": width}])
        self._original_predictions = output["instances"]

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        x = self._original_predictions
        rows = zip(
            x.pred_boxes.tensor.tolist(), x.pred_classes.tolist(), x.scores.tolist(), strict=True
        )
        origin = {
            "shift_amount": shift_amount_list[0],
            "full_shape": full_shape_list and full_shape_list[0],
        }
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(box, index, str(index), score=score, **origin)
                for box, index, score in rows
            ]
        ]

    def detect(self, image: np.ndarray) -> dict[str, Instances]:
        """Run SAHI with its default overlap, merging and whole-image pass."""
        result = get_sliced_prediction(image, self, self._tile_size, self._tile_size, verbose=0)
        objects = result.object_prediction_list
        instances = Instances(
            image.shape[:2],
            pred_boxes=Boxes(torch.tensor([x.bbox.to_xyxy() for x in objects]).view(-1, 4)),
            scores=torch.tensor([x.score.value for x in objects]),
            pred_classes=torch.tensor([x.category.id for x in objects]),
        )
        return {"instances": instances}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a sliced run of an RGB model")
    parser.add_argument("data", help="a dataset")
    parser.add_argument("--split", default="test")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th image")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    (dataset_name,) = register_splits(args.data, args.split)
    predictor = Predictor(args.run, device="cpu")
    if not (slicing := predictor.slicing):
        parser.error(f"{args.run} is not a sliced run")
    detectors: dict[str, Any] = {
        "erpn_d2": predictor,
        **{
            f"SAHI, tiles of {size}": SahiModel(predictor, slicing.scale, size).detect
            for size in (2 * slicing.tile_size, 3 * slicing.tile_size)
        },
    }
    recorders = {name: DetectionRecorder(dataset_name) for name in detectors}
    seconds: dict[str, list[float]] = {name: [] for name in detectors}
    for record in DatasetCatalog.get(dataset_name)[:: args.stride]:
        image = read_image(record["file_name"])
        for name, detect in detectors.items():
            start_time = time.perf_counter()
            output = detect(image)
            seconds[name].append(time.perf_counter() - start_time)
            recorders[name].process([record], [output])
    for recorder in recorders.values():
        recorder.evaluate()
    metrics = Bootstrap({name: r.matches for name, r in recorders.items()}, resamples=1).metrics
    rows = [
        [
            name,
            metrics[name]["AP"][0],
            metrics[name]["AP50"][0],
            np.median(times),
            np.median(np.divide(times, seconds["erpn_d2"])),
        ]
        for name, times in seconds.items()
    ]
    print(format_table(["", "AP", "AP50", "Seconds per image", "Ratio"], rows, precision=2))


if __name__ == "__main__":
    main()
