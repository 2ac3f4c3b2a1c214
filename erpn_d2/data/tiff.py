"""Decoding the TIFF files that Pillow misreads or rejects."""

from typing import Any, BinaryIO

import numpy as np

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _CMYK = 0, 1, 2, 5
_ALPHA_SAMPLES = (1, 2)  # associated and unassociated
_PLANAR = 2


class TiffPage:
    """One image of a TIFF file. Only its header is read until `decode` is called.

    Attributes:
        file_index: its position among all pages, including previews and masks.
    """

    def __init__(self, page: Any, file_index: int) -> None:
        self._page, self.file_index = page, file_index
        self.stored_size: tuple[int, int] = page.imagewidth, page.imagelength
        self.orientation = int(page.tags.valueof("Orientation", 1))
        alpha_count = sum(sample in _ALPHA_SAMPLES for sample in page.extrasamples)
        self._band_count = page.samplesperpixel - alpha_count
        is_planar = page.planarconfig == _PLANAR and page.samplesperpixel > 1
        self.needs_tifffile: bool = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) and (
            page.bitspersample > 8
            or page.sampleformat != 1  # signed or floating point
            or is_planar
            or (page.photometric != _RGB and self._band_count == 3)
        )

    @property
    def is_inverted(self) -> bool:
        return self._page.photometric == _MIN_IS_WHITE

    def check_bands(self) -> None:
        if self._band_count not in ((4,) if self._page.photometric == _CMYK else (1, 3)):
            raise ValueError(
                f"it has {self._band_count} bands of {self._page.bitspersample} bits, but the "
                "model takes 1 or 3 bands"
            )
        if self._page.imagedepth > 1:
            raise ValueError(f"it is a volume of {self._page.imagedepth} slices")

    def decode(self) -> np.ndarray:
        """Return the (H, W) or (H, W, 3) samples, without alpha and before orientation."""
        # (planes, depth, H, W, interleaved samples): planes or samples has length 1.
        samples = self._page.asarray(squeeze=False)[:, 0].transpose(1, 2, 0, 3)
        samples = samples.reshape(*samples.shape[:2], -1)
        return samples[..., :3] if self._band_count == 3 else samples[..., 0]


def list_pages(file: BinaryIO, max_count: int) -> list[TiffPage]:
    """Return the first image, and later ones that are not previews or masks, up to `max_count`."""
    import tifffile

    pages: list[TiffPage] = []
    for index, page in enumerate(tifffile.TiffFile(file, offset=0).pages):
        if not index or not (page.is_reduced or page.is_mask):  # type: ignore[union-attr]
            pages.append(TiffPage(page, index))
        if len(pages) == max_count:
            break
    if not pages:
        raise ValueError("it is a truncated TIFF file without an image")
    return pages
