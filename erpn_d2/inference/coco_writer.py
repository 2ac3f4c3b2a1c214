"""Writing predictions as a COCO dataset."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances

from ..utils.files import write_text


class COCOWriter:
    """Accumulates images and their predictions for one JSON file.

    Args:
        category_ids, class_names: the COCO id and the name of each class index.
    """

    def __init__(self, path: Path, category_ids: Sequence[int], class_names: Sequence[str]) -> None:
        self.path = path
        self._categories = [
            {"id": category_id, "name": name}
            for category_id, name in zip(category_ids, class_names, strict=True)
        ]
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []  # serialized, which takes less memory than dicts

    def add_image(self, image_fields: dict[str, Any], instances: Instances) -> None:
        """Add an entry of "images", which is given its id here, with its predictions."""
        image_id = len(self._images) + 1
        self._images.append({"id": image_id, **image_fields})
        for annotation in instances_to_coco_json(instances, image_id):
            box = [round(value, 2) for value in annotation["bbox"]]
            annotation |= {
                "bbox": box,
                "area": round(box[2] * box[3], 2),
                "iscrowd": 0,
                "id": len(self._annotations) + 1,
                "category_id": self._categories[annotation["category_id"]]["id"],
            }
            self._annotations.append(json.dumps(annotation))

    def write(self) -> None:
        header = json.dumps({"info": {}, "categories": self._categories, "images": self._images})
        annotations = ",\n".join(self._annotations)
        write_text(self.path, f'{header[:-1]}, "annotations": [\n{annotations}\n]}}\n')
