"""Evaluate a run on the VOC2007 test split by the VOC07 metric, with Detectron2's evaluator."""

import logging

from detectron2.data import build_detection_test_loader
from detectron2.evaluation import inference_on_dataset

from erpn_d2 import build_evaluator
from erpn_d2.deployment import accelerate
from erpn_d2.modeling import set_cache_mode

from .common import create_parser, format_table, load_run


def main() -> None:
    parser = create_parser(f"{__doc__} DETECTRON2_DATASETS must contain VOC2007/.")
    parser.add_argument("run", help="a run directory of a YAML config, or voc")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    parser.add_argument("--dataset", default="voc_2007_test")
    parser.add_argument("--cache", action="store_true", help="use the feature cache")
    args = parser.parse_intermixed_args()

    logging.disable(logging.WARNING)
    cfg, model = load_run(args.run, args.overrides)
    set_cache_mode(model, "always" if args.cache else "never")
    loader = build_detection_test_loader(cfg, args.dataset)
    results = inference_on_dataset(accelerate(model), loader, build_evaluator(args.dataset))
    metrics = {**results["bbox"], "AR@100": results["proposal_recall"]["AR@100"]}
    print(format_table(list(metrics), [list(metrics.values())], precision=2))


if __name__ == "__main__":
    main()
