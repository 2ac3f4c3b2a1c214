import logging

from .options import Data
from .terminal import print_message, print_summary, print_table

_QUANTILES = {"Min": 0, "5%": 0.05, "Median": 0.5, "95%": 0.95, "Max": 1}


def run_command(data: Data) -> None:
    """Show a dataset's splits, classes, box sizes, anchor coverage and annotation issues."""
    import numpy as np

    from ..engine import inspect_dataset

    logging.getLogger("detectron2.erpn").setLevel(logging.ERROR)  # the issues are listed below
    inspection = inspect_dataset(data)
    splits = inspection.splits
    print_summary(inspection.training_summary)
    print_table(
        ["Split", "Images", "Empty images", "Boxes", "Ignored boxes", "Max per image"],
        [
            [
                name,
                s.image_count,
                s.empty_image_count,
                s.box_count,
                s.ignored_box_count,
                s.max_boxes_per_image,
            ]
            for name, s in splits.items()
        ],
    )
    classes = next(iter(splits.values())).box_counts_by_class
    print_table(
        ["Boxes by class", *splits],
        [[name, *(s.box_counts_by_class[name] for s in splits.values())] for name in classes],
    )
    box_sizes = np.concatenate([s.box_sizes_wh for s in splits.values()])
    if len(box_sizes):
        widths, heights = np.quantile(box_sizes, list(_QUANTILES.values()), axis=0).T
        print_table(["Box size, pixels", *_QUANTILES], [["Width", *widths], ["Height", *heights]])
    if inspection.anchor_ious:
        print_table(
            ["Anchor coverage, %", "Mean best IoU", "Boxes at IoU 0.5", "Boxes at IoU 0.7"],
            [
                [name, *(100 * float(x.mean()) for x in (ious, ious >= 0.5, ious >= 0.7))]
                for name, ious in inspection.anchor_ious.items()
            ],
        )
    issues = [f"{name}: {issue}" for name, s in splits.items() for issue in s.problems]
    issues += inspection.warnings
    print_message("\n  ".join(["\nIssues", *issues]) if issues else "\nNo issues found.")
