"""Decoding an open image file to 8-bit pixels, as it is displayed."""

import re
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from . import tiff
from .bit_depth import scale_to_uint8

MAX_MEGAPIXELS = 150
MAX_PAGES = 100_000

# Pillow detects the format from the content, and would run Ghostscript on PostScript named x.jpg.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_HEADER_SIZE = 2**12
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_SIZE_MARKER, _JPEG2000_BIT_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_BINARY_PPM_HEADER = re.compile(rb"P[56](?:(?:\s|#[^\n]*\n)+(\d+)){3}\s")  # group 1: the maximum
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageDecoder:
    """Decodes with Pillow, except where it would clip, truncate or scramble the samples.

    Args:
        file: a seekable binary file, which must stay open.
        max_pages: the number of pages or animation frames to index.

    Attributes:
        format: Pillow's name of the file format.
        page_count: at most `max_pages`.
    """

    def __init__(self, file: BinaryIO, max_pages: int = 1) -> None:
        file.seek(0)
        self._file, self._header = file, file.read(_HEADER_SIZE)
        self._tiff_pages: list[tiff.TiffPage] = []
        self._image: Any = None
        if self._header.startswith(tiff.SIGNATURES):
            self._tiff_pages = tiff.list_pages(file, max_pages)
            self.format, self.page_count = "TIFF", len(self._tiff_pages)
        else:
            self.format = self._get_pillow_image().format
            # The later images of an MPO file are previews or other views of the first.
            is_single = max_pages == 1 or self.format == "MPO"
            self.page_count = min(
                1 if is_single else getattr(self._image, "n_frames", 1), max_pages
            )

    def get_stored_size(self, page: int = 0) -> tuple[int, int]:
        """Return the width and height before orientation, if they are within the limit."""
        size = self._tiff_pages[page].stored_size if self._tiff_pages else self._image.size
        if size[0] * size[1] > MAX_MEGAPIXELS * 10**6:
            raise Image.DecompressionBombError
        return size

    def get_orientation(self, page: int = 0) -> int | None:
        if self._tiff_pages:
            return self._tiff_pages[page].orientation
        try:
            # Call the base class, because `PngImageFile.getexif` decodes the image.
            return Image.Image.getexif(self._image).get(ExifTags.Base.Orientation)
        except Exception:  # Detectron2 also treats corrupt EXIF data as absent
            return None

    def has_high_bit_depth(self) -> bool:
        """For formats other than TIFF. Pillow does not reveal the depth of a color image."""
        header = self._header
        if self.format == "PNG":
            return header[_PNG_BIT_DEPTH_OFFSET] > 8
        if self.format == "JPEG2000" and _JPEG2000_SIZE_MARKER in header[:-64]:
            return header[header.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_BIT_DEPTH_OFFSET] > 7
        match = _BINARY_PPM_HEADER.match(header)
        return int(match[1]) > 255 if match else self._image.mode.startswith(("I", "F"))

    def decode(self, page: int = 0) -> Image.Image:
        """Return an 8-bit image in any of Pillow's modes, with its orientation applied."""
        self.get_stored_size(page)
        if self._tiff_pages:
            tiff_page = self._tiff_pages[page]
            tiff_page.check_bands()
            if not tiff_page.needs_tifffile:
                return self._load_pillow_frame(tiff_page.file_index)  # Pillow orients a TIFF
            pixels = scale_to_uint8(tiff_page.decode())
            image = Image.fromarray(~pixels if tiff_page.is_inverted else pixels)
        else:
            image = self._load_pillow_frame(page)  # this also finds EXIF data after the pixels
            if self.has_high_bit_depth():
                image = Image.fromarray(scale_to_uint8(self._decode_full_depth(page)))
        method = _TRANSPOSE_BY_ORIENTATION.get(self.get_orientation(page) or 1)
        return image if method is None else image.transpose(method)

    def _get_pillow_image(self) -> Any:
        self._image = self._image or Image.open(self._file, formats=_ALLOWED_FORMATS)
        return self._image

    def _load_pillow_frame(self, index: int) -> Image.Image:
        image = self._get_pillow_image()
        if index != image.tell():
            image.seek(index)
        image.load()
        return image

    def _decode_full_depth(self, page: int) -> np.ndarray:
        """Return the (H, W) or (H, W, 3) samples, without alpha."""
        if self._image.mode.startswith(("I", "F")):
            return np.asarray(self._image)
        if page:
            raise ValueError("it is an animation with more than 8 bits per sample")
        self._file.seek(0)
        content, (width, height) = self._file.read(), self._image.size
        if match := _BINARY_PPM_HEADER.match(content):
            return np.frombuffer(content, ">u2", 3 * height * width, match.end()).reshape(
                height, -1, 3
            )
        import imagecodecs

        decode = imagecodecs.png_decode if self.format == "PNG" else imagecodecs.jpeg2k_decode
        samples = np.atleast_3d(decode(content))
        return samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]
