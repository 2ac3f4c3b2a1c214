"""Convert a trained Faster R-CNN run to ERPN, fine-tune it, and compare the AP and the speed."""

import functools
import logging
import statistics
from typing import Any

from erpn_d2 import model_zoo
from erpn_d2.comparison import Workload, summarize_ratios, time_interleaved
from erpn_d2.engine import DatasetSource, Run, load_config, train

from ..common import create_parser, format_ratio, format_table

_ROUND_COUNT = 5
_RESNET_50_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"


def compare_speed(original: Workload, converted: Workload) -> list[Any]:
    """Return both times in ms and their ratio, without acceleration."""
    functions = {
        name: functools.partial(workload.run_inference, 1, workload.model)
        for name, workload in (("original", original), ("converted", converted))
    }
    seconds = time_interleaved(functions, _ROUND_COUNT, original.device, warmup_call_count=1)
    times = [round(1e3 * statistics.median(values)) for values in seconds.values()]
    return [*times, format_ratio(*summarize_ratios(seconds["original"], seconds["converted"]))]


def build_untrained_workload(cfg: Any, dataset_name: str, device: str) -> Workload:
    """A high threshold spares the untrained heads the NMS of thousands of detections."""
    config = load_config(cfg)
    config.device, config.weights, config.score_threshold = device, "imagenet:resnet50.tv_in1k", 0.5
    config.merge_overrides(["MODEL.RESNETS.STRIDE_IN_1X1", False, "INPUT.FORMAT", "RGB"])
    preset = load_config().cfg.MODEL
    config.cfg.MODEL.PIXEL_MEAN, config.cfg.MODEL.PIXEL_STD = preset.PIXEL_MEAN, preset.PIXEL_STD
    return Workload.from_config(config, dataset_name, (600, 800))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory of a Faster R-CNN YAML config")
    parser.add_argument("data", help="the dataset that it was trained on")
    parser.add_argument("output", help="the run directory of the converted model")
    parser.add_argument("--steps", type=int, default=150, help="fine-tuning iterations")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    original, dataset = Run.open(args.run), DatasetSource(args.data)
    cfg = model_zoo.convert_to_erpn(original.load_config().cfg)
    cfg.MODEL.WEIGHTS = args.run
    converted = train(dataset, args.output, config=cfg, steps=args.steps, resume=True)
    dataset_name = dataset.get_dataset_name(dataset.select_eval_split())
    runs = original, converted
    aps = [f"{run.results['bbox']['AP']:.1f}" for run in runs]
    workloads = [Workload.from_run(run, dataset_name=dataset_name) for run in runs]
    rows = [["Trained", *aps, *compare_speed(*workloads)]]

    stock = model_zoo.get_config(_RESNET_50_CONFIG)
    configs = stock, model_zoo.convert_to_erpn(stock)
    workloads = [build_untrained_workload(x, dataset_name, cfg.MODEL.DEVICE) for x in configs]
    rows.append(["ResNet-50 at 600x800, untrained heads", "", "", *compare_speed(*workloads)])
    print(format_table(["Model", "AP", "Converted AP", "ms", "Converted ms", "Ratio"], rows))


if __name__ == "__main__":
    main()
