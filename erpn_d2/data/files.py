"""Directory listing, size-limited reading and name normalization for dataset files."""

import os
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_MAX_LIST_MEGABYTES = 200


def check_file_size(path: str | Path, max_megabytes: int) -> None:
    """Raise `ValueError` unless `path` is a regular file of at most `max_megabytes`.

    Pipes and devices are rejected because a read from them may never terminate. The message
    omits `path`, which the caller adds.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    if status.st_size > max_megabytes * 10**6:
        raise ValueError(
            f"file size {status.st_size / 1e6:,.0f} MB exceeds the limit of {max_megabytes:,} MB"
        )


def check_annotation_file(path: str | Path, max_megabytes: int) -> None:
    """Call `check_file_size`, and add `path` to its error."""
    try:
        check_file_size(path, max_megabytes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_bytes(path: str | Path, max_megabytes: int) -> bytes:
    """Read a file that passes `check_annotation_file`."""
    check_annotation_file(path, max_megabytes)
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_text(path: str | Path, max_megabytes: int) -> str:
    """Read a UTF-8 file, as `read_bytes` does."""
    try:
        return read_bytes(path, max_megabytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def read_list_file(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a file that lists the images of a split."""
    lines = read_text(path, _MAX_LIST_MEGABYTES).splitlines()
    return [line.strip() for line in lines if line.strip()]


def normalize_name(name: str) -> str:
    """Strip whitespace and convert to Unicode NFC. macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name.strip())


def normalize_class_name(name: str) -> str:
    """Apply `normalize_name`, and collapse repeated or non-breaking spaces into one space."""
    return " ".join(normalize_name(name).split())


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted paths of the non-hidden subdirectories."""
    with os.scandir(directory) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and _is_visible(e.name))


def find_subdirectory(directory: Path, *names: str) -> Path | None:
    """Return the subdirectory for the first of `names` that exists, ignoring case, or None."""
    paths = list_subdirectories(directory)
    return next((p for name in names for p in paths if p.name.lower() == name.lower()), None)


def list_files(directory: Path, suffixes: tuple[str, ...], *, recursive: bool = False) -> list[str]:
    """List the non-hidden files that have one of `suffixes`.

    Args:
        directory: the directory to list.
        suffixes: lowercase suffixes, matched case-insensitively.
        recursive: whether to include non-hidden subdirectories, also symbolic links to them.
    Returns:
        Sorted paths relative to `directory`, with "/" as the separator.
    """
    paths = _iter_files(directory, "", [directory.resolve()] if recursive else [])
    return sorted(path for path in paths if path.lower().endswith(suffixes))


def _iter_files(directory: Path, prefix: str, ancestors: list[Path]) -> Iterator[str]:
    """`ancestors` are the resolved directories that led here; empty to skip subdirectories."""
    with os.scandir(directory) as entries:
        names = [(entry.name, entry.is_dir()) for entry in entries if _is_visible(entry.name)]
    for name, is_directory in names:
        if not is_directory:
            yield prefix + name
        elif ancestors:
            target = (directory / name).resolve()
            if not any(ancestor.is_relative_to(target) for ancestor in ancestors):  # a cycle
                yield from _iter_files(target, f"{prefix}{name}/", [*ancestors, target])


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
