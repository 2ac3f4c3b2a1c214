"""Synthetic images of shapes on a random background, for running the pipeline without data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_CLASS_NAMES = ("disc", "square", "triangle")
_PLACEMENT_ATTEMPTS = 8


def generate_synthetic_image(
    rng: np.random.Generator, height: int, width: int
) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """Draw non-overlapping shapes whose colors are independent of their classes.

    Returns:
        The RGB image, and the class index and XYWH box of each shape.
    """
    background = Image.fromarray(rng.integers(30, 130, (6, 8, 3), dtype=np.uint8))
    image = background.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    instances: list[tuple[int, list[int]]] = []
    occupied = np.zeros((height, width), dtype=bool)
    for _ in range(_PLACEMENT_ATTEMPTS):
        base_size = min(height, width) * rng.uniform(0.12, 0.4)
        w, h = (int(base_size * rng.uniform(0.8, 1.2)) for _ in range(2))
        x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
        if occupied[y : y + h, x : x + w].any():
            continue
        occupied[y : y + h, x : x + w] = True
        class_index = int(rng.integers(len(_CLASS_NAMES)))
        color = tuple(rng.integers(120, 256, 3).tolist())
        right, bottom = x + w - 1, y + h - 1  # Pillow's coordinates are inclusive
        if _CLASS_NAMES[class_index] == "triangle":
            draw.polygon([(x, bottom), (right, bottom), (x + w // 2, y)], color)
        else:
            draw_shape = draw.ellipse if _CLASS_NAMES[class_index] == "disc" else draw.rectangle
            draw_shape((x, y, right, bottom), color)
        instances.append((class_index, [x, y, w, h]))
    return image, instances


def write_synthetic_dataset(
    output_directory: Path, image_counts: Mapping[str, int], height: int, width: int
) -> None:
    """Write a deterministic dataset in COCO format.

    Args:
        output_directory: the dataset directory, created if it does not exist.
        image_counts: number of images, by split name.
        height, width: image size in pixels.
    """
    rng = np.random.default_rng(0)
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(_CLASS_NAMES)]
    annotation_directory = output_directory / "annotations"
    annotation_directory.mkdir(parents=True)
    for split, image_count in image_counts.items():
        (output_directory / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(image_count):
            image, instances = generate_synthetic_image(rng, height, width)
            name = f"{image_id:04d}.jpg"
            image.save(output_directory / split / name, quality=92)
            images.append({"id": image_id, "file_name": name, "height": height, "width": width})
            for class_index, box in instances:
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": class_index + 1,
                        "bbox": box,
                        "area": box[2] * box[3],
                        "iscrowd": 0,
                    }
                )
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (annotation_directory / f"instances_{split}.json").write_text(json.dumps(coco))
