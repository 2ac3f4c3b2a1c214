"""Finding the images and videos to predict on, and writing their visualizations."""

import io
import itertools
import mimetypes
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.files import list_files
from ..data.images import IMAGE_SUFFIXES, count_pages, read_pages
from ..utils.files import PathLike, write_files
from ..utils.observer import Observer
from ..utils.text import format_examples
from .video import VIDEO_SUFFIXES, VideoWriter, read_frame_count, read_frames

_JPEG_QUALITY = 90
# Reading these is attempted, so that each is named if it fails.
_OTHER_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".psd", ".tga", ".dcm", ".svs", ".czi"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".fits"),
)


@dataclass
class MediaFile:
    """An input image or video."""

    path: Path
    visualization_path: Path  # relative to the output directory; for pages, a directory
    frame_count: int = 1  # the number of pages, or an estimate for a video
    frame_stride: int = 1

    @property
    def is_video(self) -> bool:
        return _get_media_type(self.path) == "video"

    @property
    def has_frames(self) -> bool:
        return self.is_video or self.frame_count > 1

    def read_frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the (H, W, 3) uint8 RGB array of each video frame or page."""
        if not self.is_video:
            return enumerate(read_pages(self.path))
        return zip(itertools.count(0, self.frame_stride), read_frames(self.path, self.frame_stride))

    def get_visualization_path(self, frame_index: int) -> Path:
        is_page = self.has_frames and not self.is_video
        return (
            self.visualization_path / f"{frame_index}.jpg" if is_page else self.visualization_path
        )


@dataclass
class Frame:
    """An image, or one frame of a video."""

    file: MediaFile
    index: int
    image_rgb: np.ndarray  # (H, W, 3) uint8


def find_media_files(
    inputs: Sequence[PathLike], observer: Observer, frame_stride: int
) -> list[MediaFile]:
    """List the given files and those under the given directories, with unique output paths."""
    files: dict[str, MediaFile] = {}  # by absolute path
    for input_path in (Path(name).expanduser() for name in inputs):
        if not input_path.exists():
            raise FileNotFoundError(f"{input_path} does not exist")
        paths = _list_media_paths(input_path, observer) if input_path.is_dir() else [input_path]
        if not paths:
            raise ValueError(f"{input_path} contains no images or videos")
        for path in paths:
            relative_path = path.relative_to(input_path) if input_path.is_dir() else Path(path.name)
            files.setdefault(os.path.abspath(path), MediaFile(path, relative_path))

    # The last number appended to each path. Keys are lower case, for case-insensitive file systems.
    last_numbers: dict[str, int] = {}
    for file in files.values():
        with suppress(ValueError):  # the same error is reported when the file is read
            file.frame_count = (read_frame_count if file.is_video else count_pages)(file.path)
        if file.is_video:
            file.frame_stride, file.frame_count = frame_stride, -(-file.frame_count // frame_stride)
        suffix = ".mp4" if file.is_video else ".pages" if file.has_frames else ".jpg"
        path = base = file.visualization_path.with_suffix(suffix)
        while str(path).lower() in last_numbers:
            last_numbers[str(base).lower()] += 1
            path = base.with_stem(f"{base.stem}-{last_numbers[str(base).lower()]}")
        last_numbers[str(path).lower()] = 1
        file.visualization_path = path
    return list(files.values())


def _get_media_type(path: Path) -> str:
    """Return "image", "video" or another MIME type, by the suffix."""
    suffix = path.suffix.lower()
    if suffix in (*IMAGE_SUFFIXES, *_OTHER_IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
        return "video" if suffix in VIDEO_SUFFIXES else "image"
    return (mimetypes.guess_type(f"file{suffix}")[0] or "").partition("/")[0]


def _list_media_paths(directory: Path, observer: Observer) -> list[Path]:
    paths, ignored_counts = [], Counter[str]()
    for path in sorted(directory / name for name in list_files(directory, ("",), recursive=True)):
        if _get_media_type(path) in ("image", "video") or _is_image(path):
            paths.append(path)
        else:
            ignored_counts[f"*{path.suffix.lower()}" if path.suffix else path.name] += 1
    if paths and ignored_counts:
        patterns = format_examples(
            f"{name} ({count:,})" for name, count in ignored_counts.most_common()
        )
        observer.note(f"Ignored files in {directory} that are not images or videos: {patterns}")
    return paths


def _is_image(path: Path) -> bool:
    try:
        return count_pages(path) > 0
    except ValueError:
        return False


class VisualizationWriter:
    """Draws and writes in background threads: JPEG files in parallel, video frames in order."""

    def __init__(self, output_directory: Path, thread_count: int) -> None:
        self._output_directory = output_directory
        self._image_pool, self._video_pool = ThreadPoolExecutor(thread_count), ThreadPoolExecutor(1)
        self._open_video: tuple[MediaFile, VideoWriter] | None = None

    def submit(self, frame: Frame, draw: Callable[[], np.ndarray]) -> Future[None]:
        """Schedule writing `draw()`, an (H, W, 3) uint8 RGB array, for `frame`."""
        pool = self._video_pool if frame.file.is_video else self._image_pool
        return pool.submit(self._write_frame, frame.file, frame.index, draw)

    def _write_frame(self, file: MediaFile, index: int, draw: Callable[[], np.ndarray]) -> None:
        path, image_rgb = self._output_directory / file.get_visualization_path(index), draw()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not file.is_video:
            buffer = io.BytesIO()  # given a file, Pillow can miss a short write
            Image.fromarray(image_rgb).save(buffer, "JPEG", quality=_JPEG_QUALITY)
            write_files({path: buffer.getbuffer()})
            return
        if self._open_video is None or self._open_video[0] is not file:
            self._close_video()
            height, width = image_rgb.shape[:2]
            self._open_video = file, VideoWriter(path, file.path, width, height, file.frame_stride)
        self._open_video[1].write(image_rgb)

    def _close_video(self) -> None:
        open_video, self._open_video = self._open_video, None
        if open_video is not None:
            open_video[1].close()

    def close(self) -> None:
        self._image_pool.shutdown()
        self._video_pool.shutdown()
        self._close_video()
