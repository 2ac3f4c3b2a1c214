# ruff: noqa: E501  (each case is one line)

import pickle

import imagecodecs
import numpy as np
import pytest
import tifffile
from detectron2.data import DatasetMapper, detection_utils
from PIL import Image

from erpn_d2.data import read_image
from erpn_d2.data.bit_depth import scale_to_uint8
from erpn_d2.data.images import convert_pillow_image, read_image_size

RGB = np.random.default_rng(0).integers(0, 250, (24, 32, 3), np.uint8)
GRAY = RGB[..., :1].repeat(3, axis=2)


def widen(pixels, bit_count):
    return np.round(pixels * ((2**bit_count - 1) / 255)).astype(np.uint16)


def write_planar(path, pixels, **options):
    tifffile.imwrite(path, pixels.transpose(2, 0, 1), planarconfig="separate", **options)


def write_rotated(path, pixels):
    tifffile.imwrite(path, np.rot90(pixels), photometric="rgb", extratags=[(274, "H", 1, 6)])


FILES = {
    "gray16.png": (GRAY, lambda path: Image.fromarray(widen(RGB[..., 0], 16)).save(path)),
    "gray12.tif": (GRAY, lambda path: tifffile.imwrite(path, widen(RGB[..., 0], 12), byteorder=">")),
    "inverted.tif": (GRAY, lambda path: tifffile.imwrite(path, ~widen(RGB[..., 0], 16), photometric="miniswhite")),
    "float.tif": (GRAY, lambda path: tifffile.imwrite(path, RGB[..., 0] / np.float32(255))),
    "color10.png": (RGB, lambda path: path.write_bytes(imagecodecs.png_encode(widen(RGB, 10)))),
    "color12.jp2": (RGB, lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(widen(RGB, 12)))),
    "color12.ppm": (RGB, lambda path: path.write_bytes(b"P6 32 24\n65535\n" + widen(RGB, 12).astype(">u2").tobytes())),
    "lzw12.tif": (RGB, lambda path: tifffile.imwrite(path, widen(RGB, 12), photometric="rgb", compression="lzw")),
    "planar16.tif": (RGB, lambda path: write_planar(path, widen(RGB, 16), photometric="rgb")),
    "bands8.tif": (RGB, lambda path: write_planar(path, RGB, photometric="minisblack")),
    "rotated8.tif": (RGB, lambda path: write_rotated(path, RGB)),
    "rotated16.tif": (RGB, lambda path: write_rotated(path, widen(RGB, 16))),
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_every_reader_recovers_the_8_bit_image(tmp_path, name):
    (expected, write_file), path = FILES[name], tmp_path / name
    write_file(path)
    assert read_image_size(path)[:2] == (32, 24)
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(detection_utils.read_image(str(path), "BGR"), expected[..., ::-1])
    if name != "bands8.tif":  # Pillow cannot open it
        assert np.array_equal(convert_pillow_image(Image.open(path)), expected)


def test_narrow_and_signed_ranges_are_stretched_and_outliers_ignored():
    ramp = np.arange(256).repeat(8).reshape(32, 64)
    for pixels in (30_000 + ramp).astype(np.uint16), (4 * ramp - 1000).astype(np.int16):
        assert np.array_equal(scale_to_uint8(pixels), ramp)
    with_hot_pixel = widen(ramp, 12)
    with_hot_pixel[-1, -1] = 65_535
    assert np.array_equal(scale_to_uint8(with_hot_pixel), ramp)
    assert scale_to_uint8(np.array([[np.nan, 0.2, 1]])).tolist() == [[0, 51, 255]]


def test_label_maps_are_not_scaled(tmp_path):
    Image.fromarray(np.array([[0, 3]], np.uint16)).save(tmp_path / "a.png")
    assert detection_utils.read_image(str(tmp_path / "a.png"), "L").ravel().tolist() == [0, 3]


def test_unpickling_a_mapper_imports_the_plugin():
    assert b"erpn_d2" in pickle.dumps(DatasetMapper(False, augmentations=[], image_format="RGB"))
