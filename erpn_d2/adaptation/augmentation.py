"""Augmented views of a few labeled images."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_LOG_SCALE = 0.15


def augment_image(
    image: Tensor, boxes: Tensor, epoch: int, generator: torch.Generator, flip_vertically: bool
) -> tuple[Tensor, Tensor]:
    """Scale randomly along each axis, and flip horizontally in odd epochs. Epoch 0 is unchanged.

    Args:
        image, boxes: a (C, H, W) image and its (G, 4) XYXY boxes.
        flip_vertically: also in every second pair of epochs.

    Returns:
        A float image and its transformed boxes.
    """
    image = image.float()
    if not epoch:
        return image, boxes
    image_size_wh = boxes.new_tensor([image.shape[2], image.shape[1]])
    corners = boxes.view(-1, 2, 2) / image_size_wh
    for axis in range(1 + flip_vertically):  # the low bits of `epoch` select the flips
        if epoch >> axis & 1:
            image = image.flip(2 - axis)
            corners[..., axis] = 1 - corners[..., axis].flip(1)
    jitter = 2 * torch.rand(2, generator=generator, device=generator.device) - 1
    image_size_wh = (image_size_wh * (_MAX_LOG_SCALE * jitter).exp()).ceil()
    image_size = image_size_wh.long().flip(0).tolist()
    image = F.interpolate(image[None], image_size, mode="bilinear", antialias=True)[0]
    return image, (corners * image_size_wh).flatten(1)
