"""Identifying images by the content of their files, whatever their names and paths."""

import hashlib
import os
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ..utils.files import atomic_write

_THREAD_COUNT = 8  # hashing releases the GIL, and network file systems need parallel reads
_FILES_PER_TASK = 64


class DigestCache:
    """Computes a 64-bit digest of each file once."""

    def __init__(self) -> None:
        self._digests: dict[str, int] = {}

    def compute_digests(self, paths: Iterable[str]) -> list[int]:
        paths = list(paths)
        new_paths = [path for path in dict.fromkeys(paths) if path not in self._digests]
        starts = range(0, len(new_paths), _FILES_PER_TASK)
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            for digests in pool.map(
                _hash_files, (new_paths[i : i + _FILES_PER_TASK] for i in starts)
            ):
                self._digests |= digests
        return [self._digests[path] for path in paths]

    def find_copies(self, paths: Iterable[str], other_paths: Iterable[str]) -> dict[str, str]:
        """Map each of `paths` that has the content of one of `other_paths` to that path.

        Only files whose sizes are equal are read.
        """
        sizes, other_sizes = (
            {p: os.path.getsize(p) for p in group} for group in (paths, other_paths)
        )
        common_sizes = set(sizes.values()) & set(other_sizes.values())
        paths = [path for path, size in sizes.items() if size in common_sizes]
        other_paths = [path for path, size in other_sizes.items() if size in common_sizes]
        path_by_digest = dict(zip(self.compute_digests(other_paths), other_paths, strict=True))
        return {
            path: path if path in other_sizes else path_by_digest[digest]
            for path, digest in zip(paths, self.compute_digests(paths), strict=True)
            if digest in path_by_digest
        }


def _hash_files(paths: list[str]) -> dict[str, int]:
    digests = {}
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            digests[path] = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
    return digests


def save_digests(path: Path, digests: Set[int]) -> None:
    with atomic_write(path) as file:
        file.write(np.array(sorted(digests), ">u8").tobytes())


def load_digests(path: Path) -> set[int]:
    if path.stat().st_size % 8:
        raise ValueError(f"{path} is corrupt: its size is not a multiple of 8 bytes")
    return set(np.fromfile(path, ">u8").tolist())
