"""Train each config in configs/compositions on a few COCO images, and evaluate on the same images.

This shows that each composition learns. It does not measure generalization.
"""

import logging
from pathlib import Path
from typing import Any

from erpn_d2.engine import train

from .common import create_parser, format_table

# fast_rcnn trains on the output of proposal_network. The Caffe config has no weights on a hub.
_CONFIG_NAMES = (
    "proposal_network",
    "fast_rcnn",
    "mask_rcnn",
    "keypoint_rcnn",
    "cascade_rcnn",
    "erpn_on_fpn",
    "rpn_on_dfpn",
    "rpn_with_fitted_anchors",
    "rpn_with_svm",
)
_TASK_METRICS = {"bbox": "AP50", "segm": "AP50", "keypoints": "AP50", "proposal_recall": "AR@100"}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="a COCO dataset with instances and keypoints")
    parser.add_argument("output", type=Path, help="a directory; finished runs in it are reused")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    parser.add_argument("--split", default="val2017")
    parser.add_argument("--steps", type=int, default=300, help="training iterations")
    parser.add_argument("--only", nargs="+", choices=_CONFIG_NAMES, default=_CONFIG_NAMES)
    args = parser.parse_args()

    logging.getLogger("fvcore").setLevel(logging.ERROR)  # it lists each untrained layer
    rows: list[list[Any]] = []
    for name in args.only:
        data, overrides = args.data, list(args.overrides)
        if name == "keypoint_rcnn":
            data = data / "annotations" / f"person_keypoints_{args.split}.json"
        if name == "fast_rcnn":
            proposal_files = repr((str(args.output / "proposal_network" / "box_proposals.pkl"),))
            for phase in "TRAIN", "TEST":
                overrides += [f"DATASETS.PROPOSAL_FILES_{phase}", proposal_files]
        results = train(
            data,
            args.output / name,
            overrides,
            config=f"compositions/{name}.yaml",
            steps=args.steps,
            train_split=args.split,
            split=args.split,
            resume=True,
        ).results
        rows.append([name, *(results.get(t, {}).get(m) for t, m in _TASK_METRICS.items())])
    headers = ["Config", *(f"{task} {metric}" for task, metric in _TASK_METRICS.items())]
    print(format_table(headers, rows, precision=1))


if __name__ == "__main__":
    main()
