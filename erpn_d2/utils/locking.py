"""Exclusive access to an output directory."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock, Timeout

from .files import LOCK_FILE


def lock_output[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to hold `lock_directory` on its `output` argument, if it has one."""

    @functools.wraps(function)
    def call_with_lock(*args: P.args, **kwargs: P.kwargs) -> T:
        output = inspect.signature(function).bind(*args, **kwargs).arguments.get("output")
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
        if output is None or rank > 0 or Path(output).expanduser().is_file():
            return function(*args, **kwargs)
        with lock_directory(Path(output).expanduser()):
            return function(*args, **kwargs)

    return call_with_lock


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Raise `FileExistsError` if another process holds the lock. It ends with its process.

    The directories that this creates are removed again if they stay empty.
    """
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(
            f"{directory} is in use by another erpn process. Wait for it, or use another output "
            "directory."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; `release` does that there
            (directory / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()
