"""Resolution of the image paths that annotation files contain."""

import os
from pathlib import Path
from urllib.parse import unquote

from ..files import find_subdirectory, normalize_name

_MAX_PATH_COMPONENTS = 32


def get_dataset_directory(annotation_path: Path) -> Path:
    """Return the root of the dataset that one annotation file specifies."""
    parent = annotation_path.parent
    return parent.parent if parent.name.lower() == "annotations" else parent


def list_image_directories(directory: Path, split: str) -> list[Path]:
    """Return the directories in which a dataset can have a split's images, in search order."""
    image_root = find_subdirectory(directory, "images", "JPEGImages", "data")
    image_root, split_root = image_root or directory / "images", directory / split
    candidates = [split_root, split_root / "images", image_root / split, image_root, directory]
    if Path(split).name != split or split == "..":  # an annotation file can name the split
        candidates = [image_root, directory]
    return [path for path in candidates if path.is_dir()]


class ImagePathResolver:
    """Maps image paths, which can originate on another machine, to files inside the dataset.

    Args:
        directories: the directories to search, in priority order.
    """

    def __init__(self, directories: list[Path]) -> None:
        self._directories = [str(directory) for directory in directories]
        self._listing_cache: dict[str, dict[str, str]] = {}
        self._file_name_by_path: dict[str, str] = {}

    def resolve_path(self, file_name: str) -> str:
        """Return the path of the longest suffix of `file_name` that exists in the directories.

        Raises:
            ValueError: no file matches, or a different `file_name` resolved to the same file.
        """
        # Label Studio writes URLs, and paths such as /data/local-files/?d=dir/a%20b.jpg.
        path = self.find_path(file_name) or self.find_path(unquote(file_name.replace("?d=", "/")))
        if not path:
            raise ValueError(f"image {file_name} not found in {', '.join(self._directories)}")
        if self._file_name_by_path.setdefault(path, file_name) != file_name:
            raise ValueError(
                f"{self._file_name_by_path[path]} and {file_name} resolve to the same image {path}"
            )
        return path

    def find_path(self, file_name: str) -> str | None:
        """Return the file or directory for the longest existing suffix of `file_name`, or None."""
        components = [c for c in file_name.replace("\\", "/").split("/") if c not in ("", ".")]
        for start in range(max(0, len(components) - _MAX_PATH_COMPONENTS), len(components)):
            for path in self._directories:
                for component in components[start:]:
                    # A listing never contains "..", which prevents path traversal.
                    listing = self._list_directory(path)
                    name = listing.get(component) or listing.get(normalize_name(component).lower())
                    if not name:
                        break
                    path = f"{path}/{name}"
                else:
                    return path
        return None

    def _list_directory(self, directory: str) -> dict[str, str]:
        """Index entries by exact name and, as Windows and macOS match them, by lowercase name."""
        if directory not in self._listing_cache:
            names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
            by_lowercase_name = {normalize_name(name).lower(): name for name in names}
            self._listing_cache[directory] = by_lowercase_name | {name: name for name in names}
        return self._listing_cache[directory]
