"""A bounded disk cache of the feature maps that a frozen backbone computes for each image."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

DIRECTORY_VARIABLE = "ERPN_CACHE_DIR"
LIMIT_VARIABLE = "ERPN_CACHE_GB"

_DEFAULT_LIMIT_GB = 20
_MAX_DISK_FRACTION = 0.5  # of the free space, counting the cache itself as free
_EVICTION_TARGET = 0.9  # of the limit, so that the directory is not listed at every write
_SUFFIX = ".features"

logger = logging.getLogger("detectron2.erpn")

type FeatureMaps = dict[str, Tensor]


def hash_tensors(tensors: Iterable[Tensor], settings: str) -> str:
    """Return a digest of `settings` and of the shapes, types and values of CPU `tensors`."""
    digest = hashlib.sha256(settings.encode())
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class FeatureCache:
    """Stores feature maps in float16, and evicts the least recently used ones.

    A hit, a miss and a disabled cache all return the same rounded values. Several processes can
    share the directory.
    """

    def __init__(self) -> None:
        root = os.environ.get(DIRECTORY_VARIABLE) or torch.hub.get_dir()
        self.directory = Path(root).expanduser() / "erpn_features"
        self._max_bytes = _read_limit_bytes()
        self._available_bytes = 0  # that may be written before the next eviction

    def get_or_compute(self, key: str, compute: Callable[[], FeatureMaps]) -> FeatureMaps:
        """Return the float32 feature maps stored under `key`, or those of `compute()`."""
        path = self.directory / f"{key}{_SUFFIX}"
        if (feature_maps := self._read(path)) is None:
            limit = torch.finfo(torch.float16).max
            feature_maps = {
                name: x.float().clamp(-limit, limit).half().contiguous()
                for name, x in compute().items()
            }
            self._write(path, feature_maps)
        return {name: x.float() for name, x in feature_maps.items()}

    def _read(self, path: Path) -> FeatureMaps | None:
        if self._max_bytes:
            with suppress(OSError, safetensors.SafetensorError):  # missing or truncated
                os.utime(path)
                return safetensors.torch.load(path.read_bytes())
        return None

    def _write(self, path: Path, feature_maps: FeatureMaps) -> None:
        if not self._max_bytes:
            return
        data = safetensors.torch.save(feature_maps)
        try:
            if len(data) > self._available_bytes:
                self._evict_files()
            if len(data) <= self._available_bytes:
                # The suffix makes the file of a killed process evictable too.
                with tempfile.NamedTemporaryFile(
                    dir=self.directory, suffix=_SUFFIX, delete=False
                ) as file:
                    file.write(data)
                os.replace(file.name, path)
                self._available_bytes -= len(data)
        except OSError as error:
            logger.warning("Disabling the feature cache in %s: %s", self.directory, error)
            self._max_bytes = 0

    def _evict_files(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = []
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # another process evicted it
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        used_bytes = sum(size for _, size, _ in files)
        disk_bytes = shutil.disk_usage(self.directory).free + used_bytes
        limit = min(self._max_bytes, _MAX_DISK_FRACTION * disk_bytes)
        for _, size, path in sorted(files):
            if used_bytes <= _EVICTION_TARGET * limit:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size
        # Other processes write too, so the size is measured again after a fraction of the limit.
        self._available_bytes = int((1 - _EVICTION_TARGET) * limit)


def _read_limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e9)) >= 0:
            return limit
    raise ValueError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more, got {text!r}")
