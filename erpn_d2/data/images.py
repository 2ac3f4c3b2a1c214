"""Validation and decoding of image files."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from detectron2.utils.file_io import PathManager
from PIL import Image, ImageOps

from .bit_depth import scale_to_uint8
from .decoding import MAX_MEGAPIXELS, MAX_PAGES, ImageDecoder
from .files import check_file_size

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".apng", ".bmp", ".webp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", ".avif"),
)

_MAX_MEGABYTES = 1000
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_NONBLOCKING_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_UINT16_PAIR = struct.Struct(">HH")
_JPEG_START_OF_IMAGE = b"\xff\xd8"
_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_START_OF_FRAME = (0xFFC0, 0xFFC2)  # baseline, progressive
# JFIF, ICC profile, Adobe, comment, quantization tables, Huffman tables and restart interval.
_JPEG_SKIPPED_MARKERS = {0xFFE0, 0xFFE2, 0xFFEE, 0xFFFE, 0xFFDB, 0xFFC4, 0xFFDD}


class ImageSize(NamedTuple):
    """The size after EXIF orientation, and whether the orientation swaps width and height."""

    width: int
    height: int
    is_transposed: bool


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Decode an image as the training data loader does, including its EXIF orientation.

    Returns:
        (H, W, 3) uint8 RGB array.
    Raises:
        ValueError: the file is unreadable, unsupported or exceeds a size limit.
    """
    with _open_image(os.fspath(path)) as (decoder, _):
        return _convert_to_array(decoder.decode())


def decode_image(content: bytes) -> np.ndarray:
    """Return what `read_image` returns for a file with this content."""
    with _convert_decoding_errors("The byte string"):
        return _convert_to_array(ImageDecoder(io.BytesIO(content)).decode())


def count_pages(path: Path) -> int:
    """Count the pages of a TIFF file or the frames of an animation. Raises as `read_image` does."""
    with _open_image(path, MAX_PAGES + 1) as (decoder, _):
        if decoder.page_count > MAX_PAGES:
            raise ValueError(f"it exceeds the limit of {MAX_PAGES:,} pages")
        return decoder.page_count


def read_pages(path: Path) -> Iterator[np.ndarray]:
    """Yield each page of `count_pages`, as `read_image` returns the first."""
    with _open_image(path, MAX_PAGES) as (decoder, _):
        for page in range(decoder.page_count):
            yield _convert_to_array(decoder.decode(page))


def convert_pillow_image(image: Image.Image) -> np.ndarray:
    """Return the (H, W, 3) uint8 RGB array that `read_image` gives for the file of `image`."""
    # An image that is not loaded yet is unmodified, so its file has the same content.
    if getattr(image, "tile", None) and image.tell() == 0 and (file := getattr(image, "fp", None)):
        with _convert_decoding_errors("The Pillow image"):
            if decoded := _decode_if_misread(file):
                return _convert_to_array(decoded)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_to_uint8(np.asarray(image)))
    return _convert_to_array(image)


def _convert_to_array(image: Image.Image) -> np.ndarray:
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))  # `convert` copies


def read_image_for_mapper(file_name: str) -> Image.Image | None:
    """Decode a file that Detectron2's `read_image` would misread. Return None for any other."""
    with PathManager.open(file_name, "rb") as file, _convert_decoding_errors(file_name):
        return _decode_if_misread(file)


def _decode_if_misread(file: BinaryIO) -> Image.Image | None:
    try:
        decoder = ImageDecoder(file)
    except Image.UnidentifiedImageError:
        return None
    return decoder.decode() if decoder.format == "TIFF" or decoder.has_high_bit_depth() else None


def read_image_size(path: str | Path) -> ImageSize:
    """Return the size of `read_image(path)`. Complete JPEG and PNG files are rarely decoded.

    Raises:
        ValueError: the file is unreadable, truncated, unsupported or exceeds a size limit.
    """
    if size := _parse_jpeg_size(path):
        return size
    with _open_image(path) as (decoder, file):
        width, height = decoder.get_stored_size()
        file_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, file_size - (2**16 if decoder.format == "PNG" else 2)))
        tail = file.read()
        has_trailing_exif = b"eXIf" in tail or b"Raw profile type exif" in tail
        if has_trailing_exif or not tail.endswith(_END_MARKERS.get(decoder.format, ())):
            decoder.decode()
        is_transposed = decoder.get_orientation() in (5, 6, 7, 8)
    return ImageSize(height, width, True) if is_transposed else ImageSize(width, height, False)


def _parse_jpeg_size(path: str | Path) -> ImageSize | None:
    """Fast path, 3x faster than Pillow, for complete 8-bit JPEGs without EXIF or XMP segments.

    Returns None for any other file.
    """
    try:
        descriptor = os.open(path, _NONBLOCKING_READ_FLAGS)
        try:
            file_size = os.lseek(descriptor, -2, os.SEEK_END) + 2  # raises on a pipe
            tail = os.read(descriptor, 2)
            os.lseek(descriptor, 0, os.SEEK_SET)
            header = os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
        is_complete_jpeg = header[:2] == _JPEG_START_OF_IMAGE and tail == _END_MARKERS["JPEG"]
        if not is_complete_jpeg or file_size > _MAX_MEGABYTES * 10**6:
            return None
        offset, width, height = 2, 0, 0
        while True:
            marker, segment_length = _UINT16_PAIR.unpack_from(header, offset)
            if marker == _JPEG_START_OF_SCAN and 0 < width * height <= MAX_MEGAPIXELS * 10**6:
                return ImageSize(width, height, False)
            if marker in _JPEG_START_OF_FRAME and header[offset + 4] == 8:  # bits per sample
                height, width = _UINT16_PAIR.unpack_from(header, offset + 5)
            elif marker not in _JPEG_SKIPPED_MARKERS:
                return None
            offset += 2 + segment_length
    except (OSError, ValueError, IndexError, struct.error):
        return None


@contextmanager
def _open_image(path: str | Path, max_pages: int = 1) -> Iterator[tuple[ImageDecoder, BinaryIO]]:
    """Open an image. Decoding errors in the `with` body also become `ValueError`."""
    with _convert_decoding_errors(path):
        check_file_size(path, _MAX_MEGABYTES)
        with open(path, "rb") as file:
            yield ImageDecoder(file, max_pages), file


@contextmanager
def _convert_decoding_errors(source: object) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise ValueError(f"{source} is not a readable image: unknown format") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{source} exceeds the limit of {MAX_MEGAPIXELS} megapixels") from None
    except Exception as error:  # given a corrupt file, the decoders raise nearly anything
        raise ValueError(f"{source} is not a readable image: {error}") from error
