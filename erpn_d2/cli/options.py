"""Arguments that several subcommands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    Path, Argument(metavar="DATA", help="A dataset: VOC, COCO, YOLO, LabelMe, CVAT or CSV.")
]
RunDirectory = Annotated[
    str,  # a Path would turn ./voc into voc
    Argument(metavar="RUN", help="A run directory of erpn train, or voc: the installed model."),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
Split = Annotated[
    str | None, Option(help="The evaluation split.", show_default="val, test or a held-out fifth")
]
TrainSplit = Annotated[str | None, Option(help="The training split.", show_default="train")]
Trust = Annotated[
    bool, Option("--trust", help="Let the run's lazy config call any code. Only for your own runs.")
]
SetOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key of the run's config. Repeatable."),
]
Compile = Annotated[
    bool | None,
    Option(
        "--compile/--no-compile",
        help="Use torch.compile and CUDA graphs: for long jobs on a GPU. Compiling takes minutes.",
        show_default="off",
    ),
]
