"""Evaluate a trained run with its SVM on and off, with paired bootstrap intervals over images."""

import copy
import itertools
import logging
from typing import Any

import torch
from detectron2.data import build_detection_test_loader
from detectron2.modeling import detector_postprocess

from erpn_d2.evaluation.bootstrap import Bootstrap
from erpn_d2.modeling import set_cache_mode
from erpn_d2.report import DetectionRecorder

from ..common import create_parser, format_table, load_run, register_splits


@torch.no_grad()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory of a YAML config")
    parser.add_argument("data", help="the dataset that it was trained on")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, help="evaluate only the first IMAGES images")
    parser.add_argument("--cache", action="store_true", help="use the feature cache")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    (dataset_name,) = register_splits(args.data, args.split)
    model: Any
    cfg, model = load_run(args.run)
    if args.cache:
        set_cache_mode(model, "always")
    generator, scorer = model.proposal_generator, model.proposal_generator.refiner.scorer
    # With decision values of 0, the refiner only adds the reserve proposals, at their penalty.
    reserves_only = copy.deepcopy(generator.refiner)
    reserves_only.scorer.coefficients.zero_()
    reserves_only.scorer.intercept.zero_()
    refiners = {"off": None, "reserves only": reserves_only, "on": generator.refiner}
    recorders = {variant: DetectionRecorder(dataset_name) for variant in refiners}
    for (record,) in itertools.islice(build_detection_test_loader(cfg, dataset_name), args.images):
        images = model.preprocess_image([record])
        features = model.backbone(images.tensor)
        image_size = record["height"], record["width"]
        for variant, refiner in refiners.items():
            generator.refiner = refiner
            proposals, _ = generator(images, features)
            detections, _ = model.roi_heads(images, features, proposals)
            output = {
                "proposals": detector_postprocess(proposals[0], *image_size),
                "instances": detector_postprocess(detections[0], *image_size),
            }
            recorders[variant].process([record], [output])
    for recorder in recorders.values():
        recorder.evaluate()

    bootstrap = Bootstrap({variant: recorder.matches for variant, recorder in recorders.items()})
    rows = []
    for metric in "AR@10", "AR@100", "AP":
        difference, low, high = bootstrap.interval("on", metric, minus="off")
        values = [bootstrap.interval(variant, metric).value for variant in refiners]
        rows.append([metric, *values, f"{difference:+.2f} ({low:+.2f} to {high:+.2f})"])
    image_count = len(recorders["on"].images)
    print(f"{image_count} images; weight {float(scorer.weight)}, penalty {float(scorer.penalty)}\n")
    print(format_table(["Metric", *refiners, "on - off (95% CI)"], rows, precision=1))


if __name__ == "__main__":
    main()
