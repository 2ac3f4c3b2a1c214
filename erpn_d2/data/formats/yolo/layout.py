"""Discovery of the class names, images and splits of a YOLO dataset."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...files import find_subdirectory, list_files, list_subdirectories, read_list_file, read_text
from ...images import IMAGE_SUFFIXES
from ..base import SPLIT_NAMES
from ..image_paths import ImagePathResolver

_YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "_darknet.labels", "labels.txt", "class_names.txt")
_MAX_NAMES_MEGABYTES = 2
_MAX_CLASSES = 100_000


class YOLOSource(NamedTuple):
    """The files of one split."""

    root: Path
    names_path: Path
    class_names: list[str]
    locations: list[Path]  # directories of images, or text files that list images
    has_keypoints: bool = False


def find_yolo_sources(path: Path) -> dict[str, YOLOSource]:
    """Return the source of each split. `path` is a directory, or the dataset's YAML file."""
    if not path.is_dir():
        return _read_yaml_sources(path) if path.suffix.lower() in _YAML_SUFFIXES else {}
    configs = {name: _read_yaml_sources(path / name) for name in list_files(path, _YAML_SUFFIXES)}
    configs = {name: sources for name, sources in configs.items() if sources}
    if len(configs) > 1 and "data.yaml" not in configs:
        raise ValueError(f"{path} has {' and '.join(configs)}; pass one as the dataset path")
    if configs:
        return configs.get("data.yaml") or next(iter(configs.values()))
    if not (names_path := _find_names_file(path)):
        return {}
    source = YOLOSource(path, names_path, _read_names_file(names_path), [])
    return {name: source._replace(locations=[p]) for name, p in _find_locations(path).items()}


def list_images(source: YOLOSource, location: Path) -> list[str]:
    """Return the paths of the images in a directory, or of those that a text file lists."""
    if location.is_dir():
        names = list_files(location, IMAGE_SUFFIXES, recursive=location != source.root)
        return [f"{location}/{name}" for name in names]
    directories = [location.parent, source.root, source.root / "images"]
    try:
        return list(map(ImagePathResolver(directories).resolve_path, read_list_file(location)))
    except ValueError as error:
        raise ValueError(f"The split list {location} is invalid or out of date: {error}") from error


def get_label_directory(image_directory: str, root: Path) -> str:
    """Replace the last `images` with `labels`. Without that, labels are beside the images."""
    components = list(Path(image_directory).relative_to(root).parts)
    for index in reversed(range(len(components))):
        is_images = components[index].lower() in ("images", "jpegimages")
        if is_images and (
            labels := find_subdirectory(root.joinpath(*components[:index]), "labels")
        ):
            return str(labels.joinpath(*components[index + 1 :]))
    return image_directory


def _find_locations(root: Path) -> dict[str, Path]:
    """Find the splits of a dataset that does not declare them."""
    lists = {name[:-4]: root / name for name in list_files(root, (".txt",))}
    images = find_subdirectory(root, "images", "JPEGImages", "obj_train_data", "obj", "data")
    for candidates in (
        lists,
        {path.name: path for path in list_subdirectories(root)},
        {path.name: path for path in (list_subdirectories(images) if images else [])},
    ):
        if splits := {name: p for name, p in candidates.items() if name.lower() in SPLIT_NAMES}:
            return splits
    return {"all": images or root}


def _find_names_file(root: Path) -> Path | None:
    """labelImg saves classes.txt beside the labels."""
    directories = [root, *filter(None, [find_subdirectory(root, "labels")])]
    locations = [path for path in _find_locations(root).values() if path.is_dir()]
    for location in locations:
        directories += [
            location,
            location / "labels",
            Path(get_label_directory(str(location), root)),
        ]
    for directory in filter(Path.is_dir, dict.fromkeys(directories)):
        for name in list_files(directory, (*_NAMES_FILES, ".names")):
            if name.lower() in _NAMES_FILES or name.lower().endswith(".names"):
                return directory / name
    return None


def _read_names_file(path: Path) -> list[str]:
    names = [line.strip() for line in read_text(path, _MAX_NAMES_MEGABYTES).strip().splitlines()]
    if "" in names:
        raise ValueError(
            f"{path} has an empty line after {names[names.index('') - 1]!r}, so the indices of "
            "the later classes are ambiguous"
        )
    return names


def _read_yaml_sources(path: Path) -> dict[str, YOLOSource]:
    """Read an Ultralytics data.yaml. Return no splits for any other YAML file."""
    text = read_text(path, _MAX_NAMES_MEGABYTES)
    if "names" not in text:
        return {}
    try:
        config = yaml.load(text, yaml.BaseLoader)  # only strings, so that `no` is a class name
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or "names" not in config:
        return {}
    root = path.parent
    source = YOLOSource(root, path, _parse_names(config["names"], path), [], "kpt_shape" in config)
    resolver, sources = ImagePathResolver([root]), {}
    for key in (
        key for key in config if key in SPLIT_NAMES and config[key] not in ("", "null", "~")
    ):
        entries = config[key] if isinstance(config[key], list) else [config[key]]
        if not all(isinstance(value, str) for value in (*entries, config.get("path", ""))):
            raise ValueError(f"{path}: {key} must be a path or a list of paths")
        locations = [_resolve_location(resolver, root, config.get("path", ""), e) for e in entries]
        if all(locations):
            sources[key] = source._replace(locations=list(filter(None, locations)))
        # Roboflow's "../valid/images" is also there if the export has no such split.
        elif key == "train" or any(locations) or not (key == "test" or entries[0][:3] == "../"):
            raise ValueError(f"{path}: {key} is {config[key]}, which is not inside {root}")
    if not sources:
        return {name: source._replace(locations=[p]) for name, p in _find_locations(root).items()}
    if "val" in sources and "valid" in sources["val"].locations[0].relative_to(root).parts:
        sources.setdefault("valid", sources.pop("val"))  # as the other formats name Roboflow's
    return sources


def _resolve_location(
    resolver: ImagePathResolver, root: Path, base: str, entry: str
) -> Path | None:
    """Resolve a path that may be from another machine, without losing the name of its split."""
    if entry.strip("./\\") == "":
        return root
    if not (found := resolver.find_path(f"{base}/{entry}")):
        return None
    split_names = set(entry.lower().replace("\\", "/").split("/")[-2:]) & set(SPLIT_NAMES)
    return Path(found) if split_names <= set(found.lower().split("/")[-2:]) else None


def _parse_names(names: Any, path: Path) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    is_list = isinstance(names, list) and len(names) <= _MAX_CLASSES
    if not is_list or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{path}: names must be a list of class names, or map 0, 1, ... to them")
    return names
