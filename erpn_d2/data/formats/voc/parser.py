"""The parser of Pascal VOC annotation files."""

import math
import operator
from pathlib import Path
from typing import NamedTuple

from lxml import etree

from ..builder import Size, parse_declared_size
from ..rotation import parse_rotation
from ..xml_files import parse_xml

_ROTATION_PATH = "attribute[name='rotation']/value"

_get_corners = operator.itemgetter("xmin", "ymin", "xmax", "ymax")
_get_rotated_box = operator.itemgetter("cx", "cy", "w", "h", "angle")


class VOCObject(NamedTuple):
    class_name: str
    corners: list[float]  # XYXY, before rotation
    is_continuous: bool  # whatever the exporter; VOC's corners are 1-based and inclusive
    is_difficult: bool
    degrees: float | None


class VOCFile(NamedTuple):
    """The content of one XML file."""

    image_name: str | None
    declared_size: Size | None
    objects: list[VOCObject]
    is_zero_based: bool  # whether CVAT or Label Studio wrote it


def read_voc_file(path: str | Path) -> VOCFile:
    """Parse one annotation file. Raise `ValueError` if it is invalid."""
    root = parse_xml(path)
    if root.tag != "annotation":
        root_name = root.tag.rpartition("}")[2].lower()
        if root_name not in ("annotation", "annotations") or root.find("image") is not None:
            raise ValueError(
                f"{path} is not Pascal VOC: expected the root <annotation>, got <{root.tag}>"
            )
        for element in root.iter(etree.Element):
            element.tag = etree.QName(element).localname.lower()
    image_name, declared_size, is_zero_based = None, None, False
    objects: list[VOCObject] = []
    for element in root:  # several times faster than one find() per tag
        tag = element.tag
        if tag == "object":
            try:
                objects.append(_parse_object(element))
            except ValueError as error:
                raise ValueError(f"{path}: object {len(objects) + 1} {error}") from None
        elif tag == "size":
            texts = {child.tag: child.text for child in element}
            declared_size = parse_declared_size(texts.get("width"), texts.get("height"))
        elif tag == "filename":
            image_name = element.text
        elif tag == "source":  # CVAT's has three of these placeholders; labelImg's has one
            is_zero_based |= [child.text for child in element] == ["Unknown"] * 3
        elif tag == "owner":
            is_zero_based |= element.findtext("name") == "Label Studio"
    # CVAT gives each box a rotation attribute.
    is_zero_based |= any(o.degrees is not None and not o.is_continuous for o in objects)
    return VOCFile(image_name, declared_size, objects, is_zero_based)


def _parse_object(element: etree._Element) -> VOCObject:
    name, flag, degrees, is_rotated = "", "", None, False
    texts: dict[str, str] = {}
    for child in element:
        tag = child.tag
        if tag == "name":
            name = (child.text or "").strip()
        elif tag == "bndbox" or (tag == "robndbox" and not texts):  # the second is roLabelImg's
            texts, is_rotated = {value.tag: value.text for value in child}, tag == "robndbox"
        elif tag == "difficult":
            flag = child.text or ""
        elif tag == "attributes" and (rotation := child.findtext(_ROTATION_PATH)):
            degrees = parse_rotation(rotation)
    try:
        if is_rotated:
            x, y, width, height, radians = map(float, _get_rotated_box(texts))
            corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            degrees = math.degrees(radians)
        else:
            corners = list(map(float, _get_corners(texts)))
    except (KeyError, TypeError, ValueError):
        corners = [math.nan]
    if not name or not math.isfinite(sum(corners) + (degrees or 0)):
        raise ValueError(
            f"must have a <name> and four finite <bndbox> coordinates, got {name!r} and {texts}"
        )
    is_difficult = flag != "0" and flag.strip().lower() in ("1", "1.0", "true", "yes")
    return VOCObject(name, corners, is_rotated, is_difficult, degrees)
