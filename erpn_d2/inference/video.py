"""Reading and writing video files with PyAV, an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..data.decoding import MAX_MEGAPIXELS

VIDEO_SUFFIXES = (
    *(".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv", ".asf", ".flv"),
    *(".mts", ".m2ts", ".ts", ".3gp", ".ogv", ".mxf", ".vob", ".h264", ".h265", ".mjpeg", ".y4m"),
)
_DEFAULT_FPS = Fraction(25)
_MAX_MISSING_SECONDS, _MAX_MISSING_FRAMES = 0.1, 2.5  # containers round their durations


def _import_av() -> Any:
    try:
        import av
    except ImportError:
        raise OSError("Video needs PyAV: pip install av") from None
    return av


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its video stream. Errors in the `with` body become `ValueError`."""
    av = _import_av()
    try:
        if not path.is_file():
            raise ValueError("not a regular file")
        # FFmpeg would read a relative path as a URL, and follow those in a playlist.
        options = {"protocol_whitelist": "file"}
        with av.open(str(path.resolve()), options=options) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container, container.streams.video[0]
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} is not a readable video: {cause}") from error


def _get_frame_rate(stream: Any) -> Fraction:
    rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FPS
    return Fraction(rate.numerator, rate.denominator)


def read_frame_count(path: Path) -> int:
    """Return the frame count that the file's header implies, which may be inaccurate."""
    with _open_video(path) as (container, stream):
        return max(
            1, stream.frames or round((container.duration or 0) / 1e6 * _get_frame_rate(stream))
        )


def read_frames(path: Path, stride: int = 1) -> Iterator[np.ndarray]:
    """Yield every `stride`-th frame as an (H, W, 3) uint8 RGB array, rotated as it is displayed.

    Raises:
        ValueError: after the readable frames, if the file is truncated or corrupt.
    """
    with _open_video(path) as (container, stream):
        if stream.codec_context.width * stream.codec_context.height > MAX_MEGAPIXELS * 10**6:
            raise ValueError(f"its frames exceed the limit of {MAX_MEGAPIXELS} megapixels")
        frame_count, end_seconds, is_corrupt = 0, 0.0, False
        for packet in container.demux():  # the container's duration includes the audio
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (timestamp + (packet.duration or 0)) * packet.time_base
                end_seconds = max(end_seconds, float(end))
            if packet.stream.index != stream.index:
                continue
            try:
                frames = packet.decode()
            except _import_av().InvalidDataError:
                frames, is_corrupt = [], True
            for frame in frames:
                is_corrupt |= frame.is_corrupt
                if frame_count % stride == 0:
                    yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                frame_count += 1
        seconds, frame_rate = (container.duration or 0) / 1e6, _get_frame_rate(stream)
        if container.format.name == "avi":  # FFmpeg shortens the duration of a truncated file
            seconds = max(seconds, float(stream.frames * stream.time_base))
        if seconds - end_seconds > max(_MAX_MISSING_SECONDS, _MAX_MISSING_FRAMES / frame_rate):
            raise ValueError(
                f"it is truncated after {frame_count:,} frames, at {end_seconds:.1f} of "
                f"{seconds:.1f} s"
            )
        if is_corrupt or not frame_count:
            raise ValueError(f"it has corrupt frames; {frame_count:,} were decoded")


class VideoWriter:
    """Writes an H.264 MP4 file, which browsers play, as long as the one at `source_path`.

    If a write fails, the unplayable file is deleted.
    """

    def __init__(
        self, path: Path, source_path: Path, width: int, height: int, stride: int = 1
    ) -> None:
        with _open_video(source_path) as (_, stream):
            frame_rate = _get_frame_rate(stream).limit_denominator(1001) / stride
        self._path, self._frame_count = path, 0
        self._container = _import_av().open(
            str(path.absolute()), "w", "mp4", options={"movflags": "faststart"}
        )
        self._stream = self._container.add_stream("h264", frame_rate, {"preset": "superfast"})
        encoder = self._stream.codec_context
        encoder.width, encoder.height = width + width % 2, height + height % 2  # for 4:2:0
        encoder.pix_fmt = "yuv420p"

    def write(self, image_rgb: np.ndarray) -> None:
        height, width = image_rgb.shape[:2]
        if height % 2 or width % 2:
            image_rgb = np.pad(image_rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        frame = _import_av().VideoFrame.from_ndarray(np.ascontiguousarray(image_rgb), "rgb24")
        frame.pts, self._frame_count = self._frame_count, self._frame_count + 1
        with self._delete_on_error():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._container is not None:
            with self._delete_on_error():
                self._container.mux(self._stream.encode())
                self._container.close()

    @contextmanager
    def _delete_on_error(self) -> Iterator[None]:
        if self._container is None:
            raise OSError(f"Cannot write {self._path}: an earlier frame failed")
        av = _import_av()
        try:
            yield
        except av.FFmpegError as error:
            with suppress(av.FFmpegError):
                self._container.close()
            self._container = None
            self._path.unlink(missing_ok=True)
            raise OSError(f"Cannot write {self._path}: {error.strerror}") from error
