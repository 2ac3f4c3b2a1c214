"""Collation of Detectron2's per-image inputs into the padded tensors of the static graph.

N: images; G: ground-truth boxes per image, padded with empty boxes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..proposal_generator.structures import MISSING_INSTANCES_MESSAGE

_MIN_SIZE_STEP = 32
_MIN_GT_BUCKET = 64
_GT_BUCKET_GROWTH = 4


@dataclass(frozen=True)
class PaddedBatch:
    """The input of the static graph."""

    images: Tensor  # (N, C, H, W) before normalization
    sizes_wh: Tensor  # (N, 4) input width and height before padding, then output width and height
    output_sizes: list[tuple[int, int]]  # (height, width) per image
    targets: Tensor | None  # (N, G, 5) box and class

    def to(self, device: torch.device) -> "PaddedBatch":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "PaddedBatch":
        """Called by a `DataLoader` with `pin_memory=True`."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PaddedBatch":
        fields = {"images": self.images, "sizes_wh": self.sizes_wh, "targets": self.targets}
        tensors: Any = {name: function(x) for name, x in fields.items() if x is not None}
        return replace(self, **tensors)


def round_up_to_bucket(length: int) -> int:
    """Round up to a multiple of 32 below 512, and above to one of 8 sizes per power of two."""
    return _round_up(length, max(_MIN_SIZE_STEP, 2 ** length.bit_length() // 16))


def collate_training_batch(
    records: Sequence[dict[str, Any]], size_divisibility: int, use_buckets: bool
) -> PaddedBatch:
    """Collate on the images' device. It can run in a data loader's workers.

    Args:
        records: model inputs with "image" and "instances".
        size_divisibility: the padded height and width are multiples of this; 0 for none.
        use_buckets: round the image size and G up to a few values, to limit recompilation.
    """
    if "instances" not in records[0]:
        raise ValueError(MISSING_INSTANCES_MESSAGE)
    batch = _collate_images(records, size_divisibility, use_buckets, records[0]["image"].device)
    return replace(batch, targets=_pad_targets([r["instances"] for r in records], use_buckets))


def collate_inference_batch(
    records: Sequence[dict[str, Any]],
    size_divisibility: int,
    use_buckets: bool,
    device: torch.device,
) -> PaddedBatch:
    """Collate on `device`, since a host copy would not overlap with a previous batch.

    See `collate_training_batch` for the other arguments.
    """
    return _collate_images(records, size_divisibility, use_buckets, device).to(device)


def _collate_images(
    records: Sequence[dict[str, Any]],
    size_divisibility: int,
    use_buckets: bool,
    device: torch.device,
) -> PaddedBatch:
    images = [record["image"] for record in records]
    input_sizes = [tuple(image.shape[1:]) for image in images]
    output_sizes = [
        (record.get("height", height), record.get("width", width))
        for record, (height, width) in zip(records, input_sizes, strict=True)
    ]
    padded_size = [
        _round_up(round_up_to_bucket(length) if use_buckets else length, size_divisibility or 1)
        for length in map(max, zip(*input_sizes, strict=True))
    ]
    sizes_wh = [(*a[::-1], *b[::-1]) for a, b in zip(input_sizes, output_sizes, strict=True)]
    return PaddedBatch(
        _pad_images(images, padded_size, device),
        torch.tensor(sizes_wh, dtype=torch.float32, device="cpu"),
        output_sizes,
        None,
    )


def _pad_images(images: list[Tensor], size: list[int], device: torch.device) -> Tensor:
    """The padding is left uninitialized, since `normalize_images` masks it."""
    first_image = images[0]
    if len(images) == 1 and list(first_image.shape[1:]) == size and first_image.device == device:
        return first_image[None]
    has_single_dtype = all(image.dtype == first_image.dtype for image in images)
    padded_images = torch.empty(
        (len(images), first_image.shape[0], *size),
        dtype=first_image.dtype if has_single_dtype else torch.float32,
        device=device,
        memory_format=torch.channels_last
        if first_image.stride(0) == 1
        else torch.contiguous_format,
    )
    if get_worker_info() is not None:  # avoids a second copy on transfer to the main process
        shared_storage = torch.UntypedStorage._new_shared(padded_images.nbytes)
        padded_images.set_(shared_storage, 0, padded_images.shape, padded_images.stride())
    _copy_images(padded_images, images)
    return padded_images


@torch.library.custom_op("erpn::copy_images", mutates_args=("padded_images",))
def _copy_images(padded_images: Tensor, images: list[Tensor]) -> None:
    """Copy each (C, h, w) image to the top left of its row in (N, C, H, W) `padded_images`."""
    for row, image in zip(padded_images, images, strict=True):
        row.as_strided(image.shape, row.stride()).copy_(image, non_blocking=padded_images.is_cuda)


def _pad_targets(targets: list[Any], use_buckets: bool) -> Tensor:
    gt_counts = [len(target.gt_boxes) for target in targets]
    padded_count = _MIN_GT_BUCKET if use_buckets else max(*gt_counts, 1)
    while padded_count < max(gt_counts):
        padded_count *= _GT_BUCKET_GROWTH
    boxes = torch.cat([target.gt_boxes.tensor for target in targets])
    rows = torch.column_stack([boxes, torch.cat([target.gt_classes for target in targets])])
    row_indices = [
        image_index * padded_count + gt_index
        for image_index, gt_count in enumerate(gt_counts)
        for gt_index in range(gt_count)
    ]
    indices = torch.tensor(row_indices, dtype=torch.long, device=rows.device)
    padded = rows.new_zeros(len(targets) * padded_count, 5).index_copy_(0, indices, rows)
    return padded.view(-1, padded_count, 5)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
