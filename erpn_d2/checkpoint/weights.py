"""Saving checkpoints atomically, and validating them as they load."""

import io
import re
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from ..utils.files import write_files
from .file_names import FINAL_CHECKPOINT, LAST_CHECKPOINT_FILE, LATEST_CHECKPOINT
from .safe_loading import check_pickle, read_checkpoint, read_text
from .shipped import resolve_run_path

# The layers whose output size depends on the number of classes.
_CLASS_LAYER = re.compile(
    r"\.(cls_score|svm_head|mask_head\.predictor|box_predictor(\.\d+)?\.bbox_pred)\."
)


def save_checkpoint(
    path: Path,
    model: nn.Module,
    companion_files: Mapping[str, str] = {},
    stale_files: Iterable[str] = (),
    **extra_state: Any,
) -> None:
    """Write a checkpoint in Detectron2's format, and point `last_checkpoint` at it.

    Args:
        companion_files: the text of other files in its directory, by name.
        stale_files: the names of files to delete. If a write fails, no file changes.
    """
    buffer = io.BytesIO()  # given a file, torch.save would hide the cause of a write error
    torch.save({"model": model.state_dict(), **extra_state}, buffer)
    texts = {LAST_CHECKPOINT_FILE: path.name, **companion_files}
    write_files(
        {path.with_name(name): text.encode() for name, text in texts.items()}
        | {path: buffer.getbuffer()},
        map(path.with_name, stale_files),
    )


def find_last_checkpoint(run_directory: Path) -> Path | None:
    """Return the checkpoint to resume from, if there is one."""
    names = [LATEST_CHECKPOINT, FINAL_CHECKPOINT]
    if (run_directory / LAST_CHECKPOINT_FILE).exists():
        names.insert(0, Path(read_text(run_directory / LAST_CHECKPOINT_FILE).strip()).name)
    return next(filter(Path.is_file, (run_directory / name for name in names)), None)


def find_local_checkpoint(weights: str) -> Path | None:
    """Resolve `MODEL.WEIGHTS` to a file, if it names a checkpoint, a run directory or `voc`."""
    path = resolve_run_path(weights)
    path = path / FINAL_CHECKPOINT if path.is_dir() else path
    return path if weights and path.is_file() else None


def load_checkpoint_strict(model: nn.Module, path: Path) -> dict[str, Any]:
    """Load every tensor of `model` from `path`, or raise ValueError.

    Unexpected tensors are allowed, because a module such as the SVM may be disabled.

    Returns:
        The checkpoint's entries other than "model".
    """
    checkpoint = read_checkpoint(path)
    state = checkpoint.pop("model", None)
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ValueError(f'{path} is not a Detectron2 checkpoint: it has no "model" state dict.')
    expected = model.state_dict()
    for key in expected.keys() & state.keys():
        if _CLASS_LAYER.search(key) and expected[key].shape[:1] != state[key].shape[:1]:
            raise ValueError(
                f"{path} was trained with a different number of classes: {key} has shape "
                f"{tuple(state[key].shape)}, expected {tuple(expected[key].shape)}."
            )
    try:
        missing_keys = model.load_state_dict(state, strict=False).missing_keys
    except RuntimeError as error:
        raise ValueError(f"{path} does not match the config: {str(error)[:400]}") from None
    if missing_keys:
        raise ValueError(
            f"{path} is missing {len(missing_keys)} of the model's tensors, such as "
            f"{missing_keys[0]}."
        )
    return checkpoint


def remove_class_layers(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state_dict` without the layers that depend on the classes."""
    return {
        key: tensor
        for key, tensor in state_dict.items()
        # A box regressor with 4 outputs is class-agnostic.
        if not _CLASS_LAYER.search(key) or ("bbox_pred" in key and len(tensor) == 4)
    }


class PretrainedCheckpointer(DetectionCheckpointer):
    """Loads the initial weights of a new run: ImageNet weights, or a trained detector.

    Args:
        reset_class_layers: skip the layers that depend on the classes. They would otherwise load
            whenever the number of classes is unchanged.
    """

    def __init__(self, model: nn.Module, reset_class_layers: bool = False) -> None:
        super().__init__(model, save_to_disk=False)
        self._reset_class_layers = reset_class_layers

    def load_pretrained(self, weights: str) -> None:
        """Load `weights`, a path or URL. An empty string keeps the random initialization."""
        try:
            path = weights and PathManager.get_local_path(weights.partition("?")[0])
        except (URLError, HTTPException) as error:
            raise OSError(f"Cannot download the initial weights {weights}: {error}") from error
        if weights and not Path(path).is_file():
            raise FileNotFoundError(f"The initial weights {weights} do not exist.")
        self.load(weights, checkpointables=[])

    def _load_file(self, filename: str) -> dict[str, Any]:
        (check_pickle if filename.endswith(".pkl") else read_checkpoint)(filename)
        checkpoint = super()._load_file(filename)
        if self._reset_class_layers:
            checkpoint["model"] = remove_class_layers(checkpoint["model"])
        return checkpoint

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        incompatible = super()._load_model(checkpoint)
        if {name for name, _ in self.model.named_parameters()} <= set(incompatible.missing_keys):
            raise ValueError("No tensor in the initial weights matches a parameter of the model.")
        return incompatible
