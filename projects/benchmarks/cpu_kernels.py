"""Benchmark a trained model on a CPU: eager, compiled, and with each CPU kernel disabled.

The kernels have no public switches, so this patches internal functions of erpn_d2 by name.
"""

import contextlib
import functools
import logging
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torchvision

from erpn_d2.comparison import Workload, summarize_ratios, time_interleaved
from erpn_d2.engine import Run

from ..common import create_parser, format_table


def _return_false(*_: Any, **__: Any) -> bool:
    return False


def _run_group_norm(x: torch.Tensor, *parameters: Any) -> torch.Tensor:
    return torch.group_norm(x - x.mean(dim=(2, 3), keepdim=True), x.shape[1], *parameters)


def _run_torchvision_roi_align(
    features: torch.Tensor,
    rois: torch.Tensor,
    output_size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool = True,
) -> torch.Tensor:
    return torchvision.ops.roi_align(
        features, rois, output_size, spatial_scale, sampling_ratio, aligned
    )


# For each row of the table, the attributes under `erpn_d2` that are patched to disable a kernel.
_PATCHES: dict[str, dict[str, Any]] = {
    "without Winograd convolution": {
        "layers.cpu.convolution.should_use_winograd": _return_false,
        "layers.cpu.onednn.should_use_winograd": _return_false,
    },
    "without packed and fused layers": {"layers.cpu.onednn._is_onednn_inference": _return_false},
    "without the stem's strips": {"layers.stem.supports_onednn": _return_false},
    "with torchvision's ROIAlign": {
        "modeling.roi_heads.pooling.roi_align": _run_torchvision_roi_align,
        "modeling.roi_heads.class_shortcut.roi_align": _run_torchvision_roi_align,
    },
    "with the group norm kernel": {"layers.instance_norm.instance_norm": _run_group_norm},
}


def run_with_patches(function: Callable[[], Any], patches: dict[str, Any]) -> None:
    with contextlib.ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(f"erpn_d2.{target}", replacement))
        function()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory of the default preset; its dataset must exist")
    parser.add_argument("--size", nargs=2, type=int, default=(600, 800), metavar=("H", "W"))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    run = Run.open(args.run)
    eager, compiled = (
        Workload.from_run(run, device="cpu", compile=is_compiled, input_size=tuple(args.size))
        for is_compiled in (False, True)
    )
    rows: dict[str, list[str]] = {}
    for method in Workload.run_inference, Workload.run_training_step:
        functions: dict[str, Callable[[], Any]] = {
            "eager": functools.partial(method, eager),
            "compiled": functools.partial(method, compiled),
        }
        for name, patches in _PATCHES.items():
            functions[name] = functools.partial(run_with_patches, functions["eager"], patches)
        seconds = time_interleaved(functions, args.rounds, eager.device, warmup_call_count=2)
        for name, values in seconds.items():
            median_ratio, *_ = summarize_ratios(values, seconds["eager"])
            cells = f"{1e3 * statistics.median(values):,.0f}", f"{median_ratio:.2f}"
            rows.setdefault(name, [name]).extend(cells)
    print(format_table(["", "Inference, ms", "Ratio", "Training step, ms", "Ratio"], rows.values()))


if __name__ == "__main__":
    main()
