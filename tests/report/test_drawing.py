import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from erpn_d2.report import draw_detections, drawing

BLACK_IMAGE = np.zeros((96, 128, 3), np.uint8)
BLACK_IMAGE.flags.writeable = False  # like the arrays that Pillow decodes
BOX = [20, 30, 100, 70]


def draw_labeled_box(text, class_id=0):
    return draw_detections(BLACK_IMAGE, [BOX], [text], [class_id])


def test_box_is_outline_in_class_color():
    outline = np.zeros((96, 128), bool)
    outline[30:70, 20:100] = True
    outline[31:69, 21:99] = False
    assert np.array_equal(draw_labeled_box("").any(axis=2), outline)
    assert not np.array_equal(
        draw_labeled_box("")[30, 20], draw_labeled_box("", class_id=1)[30, 20]
    )


def test_first_box_is_on_top():
    image = draw_detections(BLACK_IMAGE, [BOX, BOX], ["same", "same"], [0, 1])
    assert np.array_equal(image, draw_labeled_box("same"))


@pytest.mark.parametrize(("letter", "other_letter"), ["ab", "éè", "бд", "βδ"])
def test_different_letters_render_differently(letter, other_letter):
    assert not np.array_equal(draw_labeled_box(letter), draw_labeled_box(other_letter))
    assert np.array_equal(
        draw_labeled_box(letter)[30:], draw_labeled_box("")[30:]
    )  # the label is above the box


def test_missing_glyphs_fall_back_to_class_id(monkeypatch):
    monkeypatch.setattr(drawing, "_find_font", lambda characters: None)
    assert np.array_equal(draw_labeled_box("猫 90%", 7), draw_labeled_box("class 7: 90%", 7))


def test_out_of_bounds_and_non_finite_boxes_are_skipped():
    boxes = [[200, 0, 300, 50], [-50, -50, -1, -1], [0, 0, math.nan, 9], [0, 0, math.inf, 9]]
    assert not draw_detections(BLACK_IMAGE, boxes, ["a"] * 4, [0] * 4).any()
    assert not draw_detections(BLACK_IMAGE, np.empty((0, 4)), [], []).any()


@given(st.integers(1, 40), st.integers(1, 40), st.text(max_size=80), st.integers(0, 2000))
def test_arbitrary_label_fits_arbitrary_image_size(height, width, text, class_id):
    image = draw_detections(BLACK_IMAGE[:height, :width], [[-5, -5, 500, 500]], [text], [class_id])
    assert image.shape == (height, width, 3)
    assert image[-1].any(axis=1).all()


def test_length_mismatch_raises():
    with pytest.raises(ValueError, match="same length, got 1, 2 and 1"):
        draw_detections(BLACK_IMAGE, [BOX], ["a", "b"], [0])


def test_masks_and_keypoints_are_drawn():
    masks = np.zeros((1, 60, 60), bool)
    masks[0, 10:20, 10:20] = True
    keypoints = [[[40, 40, 1], [30, 30, 0]]]
    image = draw_detections(
        np.zeros((60, 60, 3), np.uint8), [[5, 5, 55, 55]], [""], [0], masks, keypoints
    )
    assert [bool(image[i, i].any()) for i in (15, 25, 30, 40)] == [True, False, False, True]
