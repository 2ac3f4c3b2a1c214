"""Loading ImageNet weights through Detectron2's checkpointer.

The checkpointer reads neither safetensors nor a classifier's state_dict keys, and it skips a
tensor of the wrong shape with only a warning. So the path `imagenet:NAME_OR_FILE` resolves to a
checkpoint whose keys start with `CLASSIFIER_PREFIX`, which matches no module. These tensors reach
`ImageNetBackbone` unfiltered, and it validates each. Without a name, the backbone downloads its
own weights.
"""

import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.file_io import PathHandler, PathManager
from torch import Tensor

from ...checkpoint.safe_loading import read_checkpoint

SCHEME = "imagenet:"
BOTTOM_UP_PREFIX = "backbone.bottom_up."  # a backbone without a pyramid receives these keys too
CLASSIFIER_PREFIX = BOTTOM_UP_PREFIX + "imagenet."
SOURCE_KEY = BOTTOM_UP_PREFIX + "imagenet_source"  # the name or file, as UTF-8 bytes

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # RGB

_HEAD_PREFIXES = ("fc.", "head.", "classifier.", "pre_logits.")


def convert_resnet_key(classifier_key: str) -> str:
    """Convert a state_dict key of timm's or torchvision's ResNet to Detectron2's."""
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", classifier_key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return key if key.startswith("res") else f"stem.{key}"


def encode_weights_source(name_or_file: str) -> dict[str, Tensor]:
    """Return the checkpoint entry that names the backbone's weights."""
    return {SOURCE_KEY: torch.tensor(list(name_or_file.encode()), dtype=torch.uint8)}


def read_classifier_weights(name_or_file: str) -> dict[str, Tensor]:
    """Read a classifier's state_dict, without its head, from the hub or from a file."""
    return {
        key: tensor
        for key, tensor in _read_state_dict(name_or_file).items()
        if not key.startswith(_HEAD_PREFIXES) and not key.endswith("num_batches_tracked")
    }


def _read_state_dict(name_or_file: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = Path(name_or_file).expanduser()
    if path.suffix not in (".safetensors", ".pth", ".pt", ".bin") and not path.is_file():
        repository = name_or_file if "/" in name_or_file else f"timm/{name_or_file}"
        try:
            path = Path(hf_hub_download(repository, "model.safetensors"))
        except Exception as error:  # proxy and protocol errors are the HTTP client's own classes
            raise OSError(
                f"Cannot download {SCHEME}{name_or_file} from huggingface.co/{repository}. "
                f"Check the name, or pass a local file as {SCHEME}FILE. "
                f"Cause: {' '.join(str(error).split()) or type(error).__name__}"
            ) from error
    if not path.is_file():
        raise FileNotFoundError(f"The weights {path} do not exist.")
    if path.suffix != ".safetensors":
        return read_checkpoint(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or corrupt ({error}). Delete or replace it."
        ) from None


class ImageNetHandler(PathHandler):
    """Resolves `imagenet:NAME_OR_FILE` to a temporary checkpoint in Detectron2's format."""

    @functools.cached_property
    def _temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="erpn_imagenet_")

    def _get_supported_prefixes(self) -> list[str]:
        return [SCHEME]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        source = path.removeprefix(SCHEME)
        weights = read_classifier_weights(source) if source else {}
        state_dict = {CLASSIFIER_PREFIX + key: tensor for key, tensor in weights.items()}
        state_dict |= encode_weights_source(source)
        if "layer1.0.conv1.weight" in weights:  # for the ResNet in Detectron2's built-in FPN
            for key, tensor in weights.items():
                state_dict[BOTTOM_UP_PREFIX + convert_resnet_key(key)] = tensor
        checkpoint_path = Path(self._temporary_directory.name, "backbone.pth")
        torch.save({"model": state_dict}, checkpoint_path)
        return str(checkpoint_path)


PathManager.register_handler(ImageNetHandler())
