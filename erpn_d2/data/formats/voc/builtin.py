"""A replacement for the loader of Detectron2's built-in `voc_*` datasets."""

from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from ...files import read_list_file
from ...images import read_image_size
from .parser import read_voc_file


def load_builtin_voc_split(name: str) -> list[dict[str, Any]]:
    """Load a dataset as `load_voc_instances` does, and add a `difficult` key to each annotation.

    Args:
        name: a dataset whose metadata has `dirname`, `split` and `thing_classes`.
    Returns:
        One dict per image, in Detectron2's dataset format.
    """
    metadata = MetadataCatalog.get(name)
    directory = Path(PathManager.get_local_path(metadata.dirname))
    records = []
    for stem in read_list_file(directory / "ImageSets" / "Main" / f"{metadata.split}.txt"):
        content = read_voc_file(directory / "Annotations" / f"{stem}.xml")
        file_name = str(directory / "JPEGImages" / f"{stem}.jpg")
        width, height = map(int, content.declared_size or read_image_size(file_name)[:2])
        corners = np.reshape([voc_object.corners for voc_object in content.objects], (-1, 2, 2))
        corners.sort(axis=1)
        annotations = [
            {
                "category_id": metadata.thing_classes.index(voc_object.class_name),
                "bbox": [x0 - 1, y0 - 1, x1, y1],
                "bbox_mode": BoxMode.XYXY_ABS,
                "difficult": voc_object.is_difficult,
            }
            for voc_object, ((x0, y0), (x1, y1)) in zip(
                content.objects, corners.tolist(), strict=True
            )
            if x0 < x1 and y0 < y1
        ]
        image = {"file_name": file_name, "image_id": stem, "height": height, "width": width}
        records.append({**image, "annotations": annotations})
    return records
