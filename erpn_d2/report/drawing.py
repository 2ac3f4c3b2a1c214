"""Drawing boxes and labels on an image, in a small fraction of the inference time."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .palette import COLORS, get_color

_RGB_COLORS = np.array([ImageColor.getrgb(color) for color in COLORS], np.uint8)
_MAX_LABEL_LENGTH = 48
_MASK_OPACITY = 0.45
_MIN_KEYPOINT_SCORE = 0.05  # as in Detectron2's Visualizer


def draw_detections(
    image_rgb: np.ndarray,
    boxes_xyxy: Any,
    labels: Sequence[str],
    class_ids: Any,
    masks: Any = None,
    keypoints: Any = None,
) -> np.ndarray:
    """Return a copy of an image with labeled boxes.

    Args:
        image_rgb: (H, W, 3) uint8 image.
        boxes_xyxy: (N, 4) boxes. Earlier boxes are drawn on top, so sort by descending score.
        labels: N strings. An empty string draws only the box.
        class_ids: N class indices, which select the colors.
        masks: (N, H, W) boolean masks, drawn inside their boxes.
        keypoints: (N, K, 3) x, y and score.
    """
    image = np.array(image_rgb, order="C")
    height, width = image.shape[:2]
    boxes = np.asarray(boxes_xyxy, float).reshape(-1, 4)
    if not len(boxes) == len(labels) == len(class_ids):
        raise ValueError(
            "boxes_xyxy, labels and class_ids must have the same length, "
            f"got {len(boxes)}, {len(labels)} and {len(class_ids)}"
        )
    scale = (height * width) ** 0.5
    thickness, font_size = max(round(scale / 300), 1), min(max(round(scale / 45), 11), 96)
    corners = np.nan_to_num(boxes).clip(0, [width, height] * 2).round().astype(int)
    is_visible = np.isfinite(boxes).all(axis=1) & (corners[:, 2:] > corners[:, :2]).all(axis=1)
    draw_order = np.flatnonzero(is_visible)[::-1].tolist()
    for index in draw_order:
        x0, y0, x1, y1 = corners[index]
        region, color = image[y0:y1, x0:x1], _RGB_COLORS[int(class_ids[index]) % len(COLORS)]
        if masks is not None:
            mask = np.asarray(masks[index][y0:y1, x0:x1], bool)
            region[mask] = (1 - _MASK_OPACITY) * region[mask] + _MASK_OPACITY * color
        region[:thickness] = region[-thickness:] = color
        region[:, :thickness] = region[:, -thickness:] = color
    for index in draw_order if keypoints is not None else ():
        color = _RGB_COLORS[int(class_ids[index]) % len(COLORS)]
        for x, y, score in np.asarray(keypoints[index], float):
            if score > _MIN_KEYPOINT_SCORE and 0 <= x <= width and 0 <= y <= height:
                for radius, fill in (2 * thickness + 1, color), (thickness, 255):
                    rows, columns = (
                        slice(max(int(v) - radius, 0), int(v) + radius + 1) for v in (y, x)
                    )
                    image[rows, columns] = fill
    for index in draw_order:  # a second pass, so that no outline crosses a label
        if labels[index]:
            patch = _render_label(labels[index], int(class_ids[index]), font_size)[:height, :width]
            x0, y0 = corners[index, :2]
            patch_height, patch_width = patch.shape[:2]
            top = y0 - patch_height if y0 >= patch_height else min(y0, height - patch_height)
            left = min(x0, width - patch_width)
            image[top : top + patch_height, left : left + patch_width] = patch
    return image


@functools.lru_cache(maxsize=512)
def _render_label(label: str, class_id: int, font_size: int) -> np.ndarray:
    text = " ".join("".join(c if c.isprintable() else " " for c in label).split())
    if len(text) > _MAX_LABEL_LENGTH:  # keep the suffix, which contains the score
        text = f"{text[: _MAX_LABEL_LENGTH - 12]}...{text[-9:]}"
    font_path = None  # Pillow's default font, which has only ASCII glyphs
    if not text.isascii():
        font_path = _find_font(frozenset(c for c in text if not c.isascii()))
        if font_path is None:  # placeholder glyphs would make such classes indistinguishable
            text = " ".join([f"class {class_id}:", *filter(str.isascii, text.split())])
    font, margin = _load_font(font_path, font_size), font_size // 4
    width, height = round(font.getlength(text)) + 2 * margin, font_size + margin + 1
    patch = Image.new("RGB", (width, height), get_color(class_id))
    ImageDraw.Draw(patch).text((margin, height / 2), text, "white", font, anchor="lm")
    return np.asarray(patch)


@functools.lru_cache(maxsize=32)
def _load_font(path: str | None, size: int) -> Any:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@functools.lru_cache(maxsize=4096)
def _find_font(characters: frozenset[str]) -> str | None:
    """Return the path of an installed font with glyphs for `characters` and ASCII, or None."""
    from matplotlib import font_manager  # slow to import, and not needed for ASCII labels

    fonts = sorted(
        font_manager.fontManager.ttflist,
        key=lambda font: (font.name != "DejaVu Sans", font.style != "normal", font.weight != 400),
    )
    for font in fonts:
        if "Last Resort" not in font.name and os.path.isfile(font.fname):
            face = font_manager.get_font(font.fname)
            if all(face.get_char_index(ord(c)) for c in characters | set("a0%")):
                return font.fname
    return None
