"""Measure how time and memory scale with image size and object count, with untrained weights."""

import logging
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from erpn_d2.comparison import measure_peak_memory, time_interleaved
from erpn_d2.engine import configure_topk_limits, load_config

from ..common import create_parser, format_table, get_default_device

# The long edge and the object count.
_CASES = ((1000, 10), (1000, 100), (1000, 1000), (2000, 1000), (4000, 1000))


def make_random_input(height: int, width: int, box_count: int) -> dict[str, Any]:
    """Return a training input with boxes of 10 to 30 pixels."""
    corners = torch.rand(box_count, 2) * (torch.tensor([width, height]) - 30)
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.cat([corners, corners + 10 + 20 * torch.rand(box_count, 2)], dim=1)),
        gt_classes=torch.zeros(box_count, dtype=torch.long),
    )
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    return {"image": image, "instances": instances}


def measure_case(width: int, box_count: int, device: str) -> list[Any]:
    """Return one row of the table."""
    config = load_config()
    config.merge_overrides(["MODEL.DEVICE", device, "MODEL.ROI_HEADS.NUM_CLASSES", 1])
    configure_topk_limits(config, box_count)
    model: Any = config.build_model()
    height = width * 3 // 4
    batch = [make_random_input(height, width, box_count)]

    def run_forward_backward() -> None:
        with EventStorage():
            loss: Any = sum(model.train()(batch).values())
        loss.backward()

    @torch.no_grad()
    def run_inference() -> None:
        model.eval()(batch)

    row: list[Any] = [f"{height}x{width}", box_count]
    for function in run_forward_backward, run_inference:
        peak_bytes = measure_peak_memory(function, model.device)
        (seconds,) = time_interleaved({"model": function}, 1, model.device)["model"]
        row += [seconds, peak_bytes // 2**20]
    return row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--device", default=get_default_device())
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    rows = [measure_case(*case, args.device) for case in _CASES]
    headers = ["Image", "Objects", "Training, s", "MiB", "Inference, s", "MiB"]
    print(format_table(headers, rows, precision=2))


if __name__ == "__main__":
    main()
