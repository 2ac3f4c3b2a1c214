"""Train the paper's models and test its claims. Repeating the command resumes it.

On a GPU it uses the schedule of the paper preset; on a CPU, or with --steps, a short schedule.
"""

import logging
from pathlib import Path

from erpn_d2.engine import DatasetSource
from erpn_d2.report import Contender, write_comparison

from ...common import PrintingObserver, create_parser, get_default_device
from .claims import (
    format_claim_table,
    format_coverage_table,
    format_model_table,
    format_recall_table,
)
from .variants import AblationStudy

_CPU_MAX_ITER = 600


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", help="a dataset")
    parser.add_argument("output", type=Path, help="a directory for the runs and ablations.html")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="for all models")
    parser.add_argument("--splits", nargs=2, default=(None, None), metavar=("TRAIN", "EVAL"))
    parser.add_argument("--steps", type=int, help="training iterations")
    parser.add_argument(
        "--short-side", type=int, default=224, help="the input's short edge in a short schedule"
    )
    args = parser.parse_intermixed_args()
    is_resumed = (args.output / "faster-rcnn").is_dir()
    if not is_resumed and any(args.output.glob("*")):
        parser.error(f"{args.output} is not empty. Pass another output directory.")

    logging.getLogger("fvcore").setLevel(logging.ERROR)  # it lists each untrained layer
    study = AblationStudy(
        DatasetSource(args.data),
        args.splits,
        args.output,
        args.steps or (_CPU_MAX_ITER if get_default_device() == "cpu" else None),
        args.short_side,
        args.overrides,
        PrintingObserver(),
    )
    matches = study.train_and_evaluate()
    recalls = {name: study.evaluate_recall(name) for name in ("faster-rcnn", "erpn-b", "erpn")}

    report_path = args.output / "ablations.html"
    bootstrap = write_comparison(
        report_path,
        title="The paper's ablations",
        facts={},
        contenders=[Contender(name, matches[name]) for name in sorted(matches)],
    )
    assert bootstrap is not None  # every model has matches
    tables = [format_model_table(bootstrap, sorted(matches)), format_claim_table(bootstrap)]
    tables += [format_recall_table(recalls), format_coverage_table(study.measure_anchor_coverage())]
    print("", *tables, f"Report: {report_path}", sep="\n\n")


if __name__ == "__main__":
    main()
