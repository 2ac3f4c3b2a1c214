import os
import struct

import numpy as np
import pytest
from detectron2.data import detection_utils
from PIL import Image

from erpn_d2.data import read_image
from erpn_d2.data.images import read_image_size
from tests.data.samples import write_image

parametrize_readers = pytest.mark.parametrize("read_fn", [read_image, read_image_size])


@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_size_and_pixels_match_detectron2(tmp_path, suffix, orientation):
    path = write_image(tmp_path / f"a.{suffix}", (12, 8), orientation)
    expected = detection_utils.read_image(str(path), "RGB")
    assert np.array_equal(read_image(path), expected)
    assert read_image_size(path) == (*expected.shape[1::-1], (orientation or 1) > 4)


def test_png_exif_after_pixel_data_is_applied(tmp_path):
    path = write_image(tmp_path / "a.png", (12, 8), orientation=6)
    content = path.read_bytes()
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert read_image_size(path)[:2] == read_image(path).shape[1::-1] == (8, 12)


@pytest.mark.parametrize(
    ("file_name", "mode"), [("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.png", "RGBA")]
)
def test_color_modes_convert_to_rgb(tmp_path, file_name, mode):
    path = write_image(tmp_path / file_name, mode=mode)
    assert (read_image(path).shape, read_image_size(path)) == ((96, 128, 3), (128, 96, False))


@parametrize_readers
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_trailing_bytes_are_ignored_and_truncation_raises(tmp_path, read_fn, suffix):
    path = write_image(tmp_path / f"a.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content + b"trailing bytes")
    read_fn(path)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=rf"a\.{suffix} .* truncated"):
        read_fn(path)


@parametrize_readers
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("edge_length", [12_500, 60_000])
def test_pixel_limit_is_checked_in_header(tmp_path, read_fn, edge_length):
    path = write_image(tmp_path / "a.jpg")
    sizes = struct.pack(">HH", 96, 128), struct.pack(">HH", edge_length, edge_length)
    path.write_bytes(path.read_bytes().replace(*sizes, 1))
    with pytest.raises(ValueError, match=r"a\.jpg exceeds the limit of 150 megapixels"):
        read_fn(path)


@parametrize_readers
@pytest.mark.parametrize(
    ("write_fn", "message"),
    [
        (lambda path: os.truncate(write_image(path), 2**30), "limit of 1,000 MB"),
        (os.mkfifo, "not a regular file"),
        (lambda path: Image.new("RGB", (9, 9)).save(path, "EPS"), "unknown format"),
        (lambda path: Image.new("RGBX", (9, 9)).save(path), "4 bands of 8 bits"),
    ],
)
def test_unsupported_file_raises(tmp_path, read_fn, write_fn, message):
    write_fn(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=rf"a\.tif .*{message}"):
        read_fn(tmp_path / "a.tif")
