"""Preparing the dataset and the initial weights, with or without a network."""

from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from erpn_d2.data import write_synthetic_dataset

from .settings import Settings

_RESIDUAL_SCALE = 0.2  # keeps an untrained ResNet's activations in range under frozen norms


def prepare_data(settings: Settings, data: str | None) -> str:
    """Set `settings.data`, and return a description for the report."""
    if data is not None:
        settings.data = str(Path(data).resolve())
        return Path(settings.data).name
    settings.data = str(settings.get_path("synthetic"))
    image_counts = {"train": 200, "val": 40} if settings.is_gpu else {"train": 16, "val": 4}
    height = min(settings.short_edge, 480)
    write_synthetic_dataset(Path(settings.data), image_counts, height, height * 4 // 3)
    return "synthetic dataset"


def prepare_weights(settings: Settings, directory: Path | None) -> str:
    """Set `settings.imagenet_files`, and return a description for the report.

    The weights are from `directory` if given, else from the hub, else random.
    """
    sources = []
    for depth in settings.depths:
        name, source = f"resnet{depth}", "ImageNet"
        if directory is not None:
            path = (directory / f"{name}.safetensors").resolve(strict=True)
        else:
            try:
                path = Path(hf_hub_download(f"timm/{name}.tv_in1k", "model.safetensors"))
            except Exception:  # with no network, the error may be the HTTP client's
                path, source = settings.get_path(f"{name}.safetensors"), "RANDOM"
                _write_random_weights(name, path)
        settings.imagenet_files[depth] = str(path)
        sources.append(f"{source} weights for ResNet-{depth}")
    return ", ".join(sources)


def _write_random_weights(name: str, path: Path) -> None:
    torch.manual_seed(0)
    state_dict = timm.create_model(name).state_dict()
    for key, tensor in state_dict.items():
        if key.endswith(".weight") and not tensor.any():  # each block's last norm
            tensor.fill_(_RESIDUAL_SCALE)
    save_file(state_dict, path)
