"""Exporting a run directory to a verified ONNX file."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from detectron2.data import transforms as T

from ..data import read_image
from ..data.synthetic import generate_synthetic_image
from ..utils.files import PathLike, write_files
from ..utils.locking import lock_directory
from ..utils.observer import NULL_OBSERVER, Observer
from .onnx_export import check_agreement, export_onnx
from .onnx_predictor import EXPORTED_SETTINGS
from .predictor import Predictor

_SYNTHETIC_IMAGE_SIZES = (96, 150), (413, 290), (480, 640)


def export(
    run: PathLike,
    output: PathLike,
    overrides: Sequence[Any] = (),
    *,
    images: Sequence[PathLike] = (),
    batch: bool = False,
    trust: bool = False,
    observer: Observer = NULL_OBSERVER,
) -> None:
    """Write a run's model as ONNX, if onnxruntime's outputs match PyTorch's.

    Args:
        output: the path of a new file.
        overrides, trust: as in `Predictor`.
        images: image files to compare on, in addition to synthetic and blank images.
        batch: give the graph a batch axis, and pad its outputs.
    """
    path = Path(output).expanduser()
    _check_new_file(path)
    if not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        raise ValueError("Exporting needs the onnx extra: pip install onnx onnxruntime")
    predictor = Predictor(run, overrides, device="cpu", trust=trust)
    model: Any = predictor.run.load_model(predictor.config)
    model.input_format = predictor.config.image_format
    if model.input_format not in ("RGB", "BGR"):
        raise ValueError(f"Only RGB and BGR models can be exported, got {model.input_format}")
    augmentations = predictor.config.build_test_augmentations()
    if len(augmentations) != 1 or not isinstance(resize := augmentations[0], T.ResizeShortestEdge):
        raise ValueError(
            f"The ONNX metadata can describe only one ResizeShortestEdge, got {augmentations}"
        )

    test_images = [resize.get_transform(x).apply_image(x) for x in map(read_image, images)]
    for size in _SYNTHETIC_IMAGE_SIZES:
        test_images.append(np.array(generate_synthetic_image(np.random.default_rng(0), *size)[0]))
    test_images += [np.full((9, 12, 3), gray_level, np.uint8) for gray_level in (0, 128, 255)]
    preprocessing = {
        "input": "height x width x 3, uint8, RGB",
        "short_side": int(max(resize.short_edge_length)),
        "max_long_side": int(resize.max_size),
    }
    metadata: dict[str, Any] = {"classes": predictor.classes, "preprocessing": preprocessing}
    limits = {key: predictor.get_setting(setting) for key, setting in EXPORTED_SETTINGS.items()}
    metadata |= {"limits": limits, "category_ids": list(predictor.category_ids)}
    metadata |= msgspec.to_builtins(
        {"thresholds": predictor.thresholds, "slicing": predictor.slicing}
    )
    if batch and min(limits["detections"] or 0, limits["proposals"] or 0) < 1:
        raise ValueError("A batch axis needs limits on the numbers of detections and proposals.")
    graph = export_onnx(
        model,
        {key: json.dumps(value) for key, value in metadata.items()},
        (limits["detections"], limits["proposals"]) if batch else None,
    )
    detection_counts = check_agreement(graph, model, test_images)
    with lock_directory(path.with_name(f".{path.name}.lock")):
        _check_new_file(path)  # another export may have finished meanwhile
        write_files({path: graph})
    coverage = (
        f"{sum(detection_counts)} detections in {len(detection_counts)} images, of which "
        f"{detection_counts.count(0)} have none"
    )
    observer.facts({"Matches PyTorch on": coverage})
    if predictor.slicing:
        observer.note("The graph takes one tile. erpn predict slices images as its metadata says.")
    if not sum(detection_counts):
        observer.note("Only the proposals were compared. Pass your own images with --check.")


def _check_new_file(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists. Use another output file.")
