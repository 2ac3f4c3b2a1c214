"""Writing detections as YOLO or VOC label files, to be corrected in a labeling tool."""

from collections.abc import Callable, Sequence
from pathlib import Path

from detectron2.structures import Instances
from lxml import etree
from lxml.builder import E

from ..utils.checks import get_choice
from ..utils.files import write_text


def _format_yolo(instances: Instances, classes: Sequence[str], image_name: str) -> str:
    boxes = instances.pred_boxes.tensor.double() / instances.scores.new_tensor(
        instances.image_size[::-1] * 2
    )
    return "".join(
        f"{index} {(x0 + x1) / 2:.6f} {(y0 + y1) / 2:.6f} {x1 - x0:.6f} {y1 - y0:.6f}\n"
        for index, (x0, y0, x1, y1) in zip(
            instances.pred_classes.tolist(), boxes.tolist(), strict=True
        )
    )


def _format_voc(instances: Instances, classes: Sequence[str], image_name: str) -> str:
    height, width = map(str, instances.image_size)
    root = E.annotation(
        E.filename(_remove_control_characters(image_name)),
        E.size(E.width(width), E.height(height), E.depth("3")),
    )
    boxes = instances.pred_boxes.tensor.round().int().tolist()
    for index, (x0, y0, x1, y1) in zip(instances.pred_classes.tolist(), boxes, strict=True):
        corners = {"xmin": x0 + 1, "ymin": y0 + 1, "xmax": max(x1, x0 + 2), "ymax": max(y1, y0 + 2)}
        box = E.bndbox(*(E(tag, str(value)) for tag, value in corners.items()))
        root.append(
            E.object(E.name(_remove_control_characters(classes[index])), E.difficult("0"), box)
        )
    return etree.tostring(root, encoding="unicode", pretty_print=True)


def _remove_control_characters(text: str) -> str:
    return "".join(filter(str.isprintable, text))


_FORMATS: dict[str, tuple[str, Callable[[Instances, Sequence[str], str], str]]] = {
    "yolo": (".txt", _format_yolo),
    "voc": (".xml", _format_voc),
}


class LabelWriter:
    """Writes one file per image into `directory`, and for YOLO `classes.txt`."""

    def __init__(self, directory: Path, format_name: str, classes: Sequence[str]) -> None:
        self._suffix, self._format_labels = get_choice("labels", format_name, _FORMATS)
        self._directory, self._classes = directory, classes
        directory.mkdir()
        if format_name == "yolo":
            write_text(directory / "classes.txt", "".join(f"{name}\n" for name in classes))

    def write(self, relative_path: Path, image_name: str, instances: Instances) -> None:
        """Write the labels of an image. The suffix of `relative_path` is replaced."""
        path = self._directory / relative_path.with_suffix(self._suffix)
        if path.exists():
            raise FileExistsError(f"The labels of {image_name} would overwrite {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._format_labels(instances, self._classes, image_name), encoding="utf-8")
