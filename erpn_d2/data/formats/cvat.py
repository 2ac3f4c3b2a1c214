"""The `DatasetReader` for "CVAT for images": one XML file for all images."""

from pathlib import Path
from typing import Any

import numpy as np

from ..files import find_subdirectory, list_files
from .annotations import SplitAnnotations
from .base import DatasetReader, name_split_files
from .builder import SplitBuilder, parse_declared_size
from .image_paths import ImagePathResolver, get_dataset_directory, list_image_directories
from .masks import build_ellipse_polygon, encode_mask_crop
from .rotation import parse_rotation
from .xml_files import identify_xml_format, iter_elements

_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


class CVATReader(DatasetReader[SplitBuilder]):
    """Reads boxes, polygons, ellipses and masks. A project's subsets are the splits."""

    layout_description = "CVAT's annotations.xml"

    def detect_splits(self, path: Path) -> dict[str, SplitBuilder]:
        """The subsets are known only once a file is parsed, so this parses it."""
        paths = [path] if path.suffix.lower() == ".xml" and not path.is_dir() else []
        if path.is_dir():
            for directory in filter(None, [path, find_subdirectory(path, "annotations")]):
                paths += [directory / name for name in list_files(directory, (".xml",))]
        paths = [xml_path for xml_path in paths if identify_xml_format(xml_path) == "CVAT"]
        builders: dict[str, SplitBuilder] = {}
        for name, xml_path in name_split_files(paths).items():
            directory = path if path.is_dir() else get_dataset_directory(path)
            subsets = _parse_file(xml_path, directory, name)
            has_subsets = len(subsets) > 1
            prefix = f"{name}_" if len(paths) > 1 else ""
            builders |= {prefix + s if has_subsets else name: b for s, b in subsets.items()}
        return builders

    def read_split(self, source: SplitBuilder) -> SplitAnnotations:
        return source.build()


def _parse_file(path: Path, directory: Path, default_subset: str) -> dict[str, SplitBuilder]:
    class_names: list[str] = []
    builders: dict[str, SplitBuilder] = {}
    resolvers: dict[str, ImagePathResolver] = {}
    for element in iter_elements(path, "end", "label", "image", "track"):
        if element.tag == "track":
            raise ValueError(f'{path} is "CVAT for video". Export "CVAT for images" instead.')
        if element.tag == "label":
            name = element.findtext("name", "").strip()
            if name and element.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA:
                class_names.append(name)
            continue
        subset, name = element.get("subset") or default_subset, element.get("name", "")
        if subset not in builders:
            builders[subset] = SplitBuilder(class_names)
            resolvers[subset] = ImagePathResolver(list_image_directories(directory, subset))
        builder, source_name = builders[subset], f"{name} in {path}"
        try:
            size = parse_declared_size(element.get("width"), element.get("height"))
            index = builder.add_image(resolvers[subset].resolve_path(name), source_name, size)
            for shape in element:
                if not _add_shape(builder, index, shape) and shape.tag != "tag":
                    builder.issues["Skipped points, lines, skeletons and cuboids"].append(name)
        except KeyError as error:
            raise ValueError(f"{source_name}: a shape has no {error.args[0]} attribute") from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{source_name}: {error}") from error
        element.clear()
    return builders


def _add_shape(builder: SplitBuilder, image_index: int, shape: Any) -> bool:
    """Return False for a shape that has no area."""
    tag, attributes = shape.tag, shape.attrib
    if tag not in ("box", "polygon", "ellipse", "mask"):
        return False
    name, rotation = attributes["label"], attributes.get("rotation")
    degrees = parse_rotation(rotation) if rotation else 0
    if tag == "box":
        corners = [float(attributes[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
        builder.add_box(image_index, name, corners, degrees=degrees)
    elif tag == "polygon":
        polygon = list(map(float, attributes["points"].replace(";", ",").split(",")))
        builder.add_polygon(image_index, name, polygon, int(attributes.get("group_id", 0)) or None)
    elif tag == "ellipse":
        x, y, x_radius, y_radius = (float(attributes[key]) for key in ("cx", "cy", "rx", "ry"))
        polygon = build_ellipse_polygon(complex(x, y), x_radius, y_radius, degrees)
        builder.add_polygon(image_index, name, polygon)
    else:
        image = builder.images[image_index]
        left, top, width, height = (int(attributes[k]) for k in ("left", "top", "width", "height"))
        run_lengths = list(map(int, attributes["rle"].split(",")))  # by rows, starting with zeros
        if not sum(run_lengths) == width * height <= 4 * image.width * image.height:
            raise ValueError(
                f"a mask's rle must cover its {width}x{height} pixels, inside the image; got "
                f"{sum(run_lengths)} pixels"
            )
        crop = (np.arange(len(run_lengths)) % 2 == 1).repeat(run_lengths).reshape(height, width)
        builder.add_mask(image_index, name, encode_mask_crop(crop, left, top, image))
    return True
