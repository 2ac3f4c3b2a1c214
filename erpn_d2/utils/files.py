"""Writing files without losing or overwriting data."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]

LOCK_FILE = ".erpn.lock"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` only if the block completes."""
    temporary_path = path.with_name(f".{path.name}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        with open(temporary_path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno is None and error.__cause__:  # from a nested `atomic_write`
            raise
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_files(
    contents: Mapping[Path, bytes | memoryview], stale_paths: Iterable[Path] = ()
) -> None:
    """Replace several files and delete `stale_paths`, only once all contents are on the disk."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for path in stale_paths:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically. NaN and Inf, which JSON does not have, become null."""
    finite_value = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite_value, indent=1) + "\n")


def has_content(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with more than a lock file."""
    return path.exists() and (not path.is_dir() or any(p.name != LOCK_FILE for p in path.iterdir()))


def check_output_directory(
    directory: Path, dataset_path: Path | None = None, hint: str = ""
) -> None:
    """Raise if `directory` is not empty, or is inside `dataset_path`.

    Args:
        hint: appended to the message for a directory that is not empty.
    """
    if has_content(directory):
        raise FileExistsError(f"{directory} is not empty. Use another output directory{hint}.")
    if dataset_path and directory.resolve().is_relative_to(dataset_path.resolve()):
        raise ValueError(
            f"{directory} is inside the dataset {dataset_path}. Use an output directory outside it."
        )
