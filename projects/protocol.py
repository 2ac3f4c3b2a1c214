"""Train and evaluate one model with the short protocol of docs/results.md."""

from detectron2.utils.logger import setup_logger

from erpn_d2.comparison import build_baseline_config
from erpn_d2.engine import load_config, train

from .common import DEFAULT_PRESET, PrintingObserver, build_schedule_overrides, create_parser


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", help="a dataset")
    parser.add_argument("output", help="a new run directory")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    parser.add_argument("--model", help="another YAML config, or a baseline: stock or stock-light")
    parser.add_argument(
        "--preset", default=DEFAULT_PRESET, help="ERPN's config; a baseline gets its backbone"
    )
    parser.add_argument(
        "--splits", nargs=2, default=("trainval", "test"), metavar=("TRAIN", "EVAL")
    )
    parser.add_argument("--steps", type=int, default=600, help="training iterations")
    parser.add_argument("--short-side", type=int, default=320, help="the input's short edge")
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_intermixed_args()

    setup_logger()
    config = args.model or args.preset
    if args.model in ("stock", "stock-light"):
        config = build_baseline_config(load_config(args.preset), args.model, args.short_side)
    train(
        args.data,
        args.output,
        [*build_schedule_overrides(args.steps, args.short_side, None), *args.overrides],
        config=config,
        train_split=args.splits[0],
        split=args.splits[1],
        resume=args.resume,
        observer=PrintingObserver(),
    )


if __name__ == "__main__":
    main()
