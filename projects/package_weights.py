"""Write a run without its frozen backbone and its training state, as the installed `voc` is."""

from pathlib import Path

import torch

from erpn_d2.engine import Run
from erpn_d2.modeling import encode_weights_source

from .common import create_parser

_PRETRAINED_PREFIXES = "backbone.bottom_up.body.", "backbone.bottom_up.input_"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run directory of the DINOv2 preset")
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()

    run = Run.open(args.run)
    config = run.load_config(args.overrides, "cpu")
    model = run.load_model(config)
    if not model.get_submodule("backbone.bottom_up").is_frozen():  # type: ignore[operator]
        parser.error(f"{args.run} has a trained backbone, which cannot be omitted")
    weight_names = {name for name, parameter in model.named_parameters() if parameter.dim() > 1}
    state = encode_weights_source(config.timm_name or "")
    for name, tensor in model.state_dict().items():
        if ".fitter.bank." in name:  # the SVM's training samples; an expanded zero is one value
            state[name] = tensor.new_zeros(()).expand_as(tensor)
        elif not name.startswith(_PRETRAINED_PREFIXES):
            state[name] = tensor.half() if name in weight_names else tensor

    args.output.mkdir(parents=True)
    config.output_directory = "./output"
    config.train_datasets, config.test_datasets = "voc_2007_trainval", "voc_2007_test"
    run.folder, run.data = args.output, None
    run.save(config)
    torch.save({"model": state}, args.output / "model_final.pth")


if __name__ == "__main__":
    main()
