"""The box repairs that every reader applies after parsing."""

from collections.abc import Callable

import numpy as np

from .annotations import SplitAnnotations

# In pixels. Annotation tools round coordinates, and use either 0-based or 1-based indices.
_BOUNDARY_TOLERANCE = 1.0
_MAX_OVERSHOOT = 1.1  # relative to the image size; boxes are often drawn slightly past the border


def repair_boxes(
    split: SplitAnnotations,
    get_source_name: Callable[[int], str],
    mismatched_sizes: dict[int, tuple[float, float]],
) -> None:
    """Swap reversed corners, clip boxes, drop empty boxes and sort the rows by image, in place.

    Args:
        split: the parsed annotations. Each repair is recorded in `split.issues`.
        get_source_name: maps an image index to the location of its annotations, for messages.
        mismatched_sizes: the declared (width, height), by image index, of the images whose
            actual size differs.
    Raises:
        ValueError: an image in `mismatched_sizes` may have been resized after annotation.
    """
    _check_declared_sizes(split, get_source_name, mismatched_sizes)
    image_sizes = np.array([image[2:] for image in split.images], np.int32).reshape(-1, 2)
    rows = _find_invalid_rows(split, image_sizes)
    image_indices = split.image_indices[rows]
    xy, wh = np.hsplit(split.boxes[rows], 2)

    def add_issue(description: str, mask: np.ndarray) -> None:
        split.add_issue(description, [get_source_name(i) for i in image_indices[mask].tolist()])

    zero_area = (wh == 0).any(axis=1)
    add_issue("Dropped boxes with no area", zero_area)
    add_issue("Swapped the reversed corners of boxes", (wh < 0).any(axis=1) & ~zero_area)
    xy += wh.clip(max=0)
    np.abs(wh, out=wh)

    start_excess = (-xy).clip(min=0)
    end_excess = (xy + wh - image_sizes[image_indices]).clip(min=0)
    out_of_bounds = (np.maximum(start_excess, end_excess) > _BOUNDARY_TOLERANCE).any(axis=1)
    out_of_bounds &= ~zero_area
    split.add_issue(
        "Replaced the declared image size with the actual size",
        [get_source_name(index) for index in mismatched_sizes],
    )
    xy += start_excess
    wh -= start_excess + end_excess
    keep = (wh > 1e-9).all(axis=1)
    add_issue("Dropped boxes outside their image", ~keep & ~zero_area)
    add_issue("Clipped boxes to their image", out_of_bounds & keep)

    split.boxes[rows] = np.hstack([xy, wh])
    split.dropped_box_count += int((~keep).sum())
    if not keep.all() or (split.image_indices[1:] < split.image_indices[:-1]).any():
        kept_rows = np.delete(np.arange(len(split.boxes)), rows[~keep])
        split.select_rows(kept_rows[np.argsort(split.image_indices[kept_rows], kind="stable")])


def check_pixel_coordinates(boxes: np.ndarray) -> None:
    """Raise `ValueError` if all (N, 4) `boxes` are fractions of the image size."""
    if 0 < boxes.max(initial=0) <= 1 and (boxes % 1).any():
        raise ValueError("bbox must be in pixels, got normalized coordinates (all at most 1)")


def _check_declared_sizes(
    split: SplitAnnotations,
    get_source_name: Callable[[int], str],
    mismatched_sizes: dict[int, tuple[float, float]],
) -> None:
    """Raise unless the boxes show that they are in the actual size, not the declared one."""
    if not mismatched_sizes:
        return
    extents = np.zeros((len(split.images), 2))  # the highest x and y of each image's boxes
    for rows in split.iter_chunks():
        xy, wh = np.hsplit(split.boxes[rows], 2)
        has_area = wh.all(axis=1, keepdims=True)
        np.maximum.at(extents, split.image_indices[rows], (xy + wh.clip(min=0)) * has_area)
    # A size that one image's boxes exceed is a placeholder wherever it is declared.
    placeholder_sizes = {
        size
        for i, size in mismatched_sizes.items()
        if (extents[i] > np.multiply(size, _MAX_OVERSHOOT)).any()
    }
    for index, declared_size in mismatched_sizes.items():
        image = split.images[index]
        actual_size = np.array([image.width, image.height])
        is_equivalent = np.allclose(sorted(declared_size), sorted(actual_size), rtol=0.01, atol=1)
        if (extents[index] > actual_size + _BOUNDARY_TOLERANCE).any() or not (
            is_equivalent or declared_size in placeholder_sizes or not extents[index].any()
        ):
            raise ValueError(
                f"{get_source_name(index)} declares the image size {declared_size[0]:g}x"
                f"{declared_size[1]:g}, but {image.file_name} is {image.width}x{image.height}. "
                "If the image was resized or rotated after annotation, restore it or transform "
                "the boxes. If only the declared size is wrong, correct it."
            )


def _find_invalid_rows(split: SplitAnnotations, image_sizes: np.ndarray) -> np.ndarray:
    """Return the indices of the boxes that are empty, reversed or not inside their image."""
    invalid = np.zeros(len(split.boxes), dtype=bool)
    for rows in split.iter_chunks():
        xy, wh = np.hsplit(split.boxes[rows], 2)
        valid = (xy >= 0) & (wh > 0) & (xy + wh <= image_sizes[split.image_indices[rows]])
        invalid[rows] = ~valid.all(axis=1)
    return np.flatnonzero(invalid)
