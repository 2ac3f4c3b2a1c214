"""A ring buffer of SVM samples from the most recent training images."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

Samples = dict[str, Tensor]  # every tensor has one row per image

_FINGERPRINT_RTOL = 1e-5


def compute_fingerprints(gt_boxes: Tensor, image_sizes_wh: Tensor) -> Tensor:
    """Identify images by the y coordinates of their boxes: a proposal generator gets no image IDs.

    Args:
        gt_boxes: (N, G, 4).
        image_sizes_wh: (N, 2).
    Returns:
        (N,) values that are invariant to resizing and horizontal flipping.
    """
    return (gt_boxes[..., 1] + 2**0.5 * gt_boxes[..., 3]).sum(dim=1) / image_sizes_wh[:, 1]


def group_by_fingerprint(fingerprints: Tensor) -> Tensor:
    """Return (S,) consecutive IDs from 0, which are equal for rows of the same image."""
    sorted_values, order = fingerprints.sort()
    differences = sorted_values.diff(prepend=sorted_values[:1])
    is_new_image = differences > _FINGERPRINT_RTOL * sorted_values
    return torch.empty_like(order).scatter(0, order, is_new_image.cumsum(dim=0))


class SampleBank(nn.Module):
    """Stores samples in buffers, so that a resumed run refits on the same samples.

    Args:
        capacity: number of images.
        shapes: shape of one image's row, by field name.
    """

    images_seen: Tensor

    def __init__(self, capacity: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.capacity = capacity
        self.field_names = list(shapes)
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(capacity, *shape))
        self.register_buffer("images_seen", torch.tensor(0))

    def __len__(self) -> int:
        return min(int(self.images_seen), self.capacity)

    def add(self, samples: Samples) -> None:
        """Overwrite the oldest rows with the first `capacity` rows of `samples`."""
        row_count = min(len(samples[self.field_names[0]]), self.capacity)
        offsets = torch.arange(row_count, device=self.images_seen.device)
        row_indices = (self.images_seen + offsets) % self.capacity
        for name in self.field_names:
            rows = samples[name] if len(samples[name]) == row_count else samples[name][:row_count]
            self.get_buffer(name).index_copy_(0, row_indices, rows.float())
        self.images_seen += row_count

    def get_samples(self) -> Samples:
        """Return views of the filled rows."""
        row_count = len(self)
        return {name: self.get_buffer(name)[:row_count] for name in self.field_names}
