"""Running timm's `VisionTransformer` on a padded batch, as if on each image alone.

N: images; H, W: rows and columns of patches.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CUBIC_COEFFICIENT = -0.5  # that of torch's antialiased bicubic interpolation, which timm uses
_DEPTH_FRACTIONS = (1, 3 / 4, 1 / 2)  # the last block is first, so it is DFPN's "top"


def find_content_mask(images: Tensor, stride: int) -> Tensor:
    """Return the (N, 1, H, W) mask of the patches that are not entirely padding.

    A backbone is not given the image sizes. Detectron2 pads the normalized images with zeros at
    the bottom and on the right, so the content ends at the last nonzero row and column.
    """
    magnitudes = F.max_pool2d(images.detach().abs().amax(dim=1, keepdim=True), stride)
    masks = []
    for dim, other_dim in (2, 3), (3, 2):
        is_nonzero = (magnitudes.amax(dim=other_dim, keepdim=True) != 0).long()
        counts = is_nonzero.cumsum(dim)
        is_first = torch.ones_like(is_nonzero).cumsum(dim) == 1
        masks.append((counts - is_nonzero < is_nonzero.sum(dim, keepdim=True)) | is_first)
    return masks[0] & masks[1]


class ViTFeatures(nn.Module):
    """Outputs the patch tokens of three blocks, after the final norm, as feature maps.

    Attention ignores the padding, and each image gets position embeddings for its own size.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.stride: int = model.patch_embed.patch_size[0]
        depths = {round(fraction * len(model.blocks)) for fraction in _DEPTH_FRACTIONS} - {0}
        self.depths = sorted(depths, reverse=True)

    def forward(self, images: Tensor, content_mask: Tensor) -> list[Tensor]:
        """Return an (N, C, H, W) feature map for each of `depths`. It is zero on the padding."""
        model = self.model
        image_count, _, height, width = content_mask.shape
        tokens = self._embed_patches(images, content_mask)
        prefix_count = model.num_prefix_tokens
        key_mask = torch.cat(
            [content_mask.new_ones(image_count, prefix_count), content_mask.flatten(1)], dim=1
        )
        outputs = {}
        for depth, block in enumerate(model.blocks, start=1):
            tokens = block(tokens, attn_mask=key_mask[:, None, None])
            if depth in self.depths:
                patches = model.norm(tokens[:, prefix_count:]).reshape(
                    image_count, height, width, -1
                )
                outputs[depth] = patches.permute(0, 3, 1, 2) * content_mask
        return [outputs[depth] for depth in self.depths]

    def _embed_patches(self, images: Tensor, content_mask: Tensor) -> Tensor:
        """Return (N, prefix tokens + H * W, C) tokens with their position embeddings."""
        model = self.model
        patches = model.patch_embed(images)  # (N, H, W, C)
        embedded_prefix_count = 0 if model.no_embed_class else model.num_prefix_tokens
        grid = model.pos_embed[0, embedded_prefix_count:].unflatten(0, model.patch_embed.grid_size)
        row_weights = _compute_bicubic_weights(content_mask[:, 0, :, 0], grid.shape[0])
        column_weights = _compute_bicubic_weights(content_mask[:, 0, 0, :], grid.shape[1])
        rows = (row_weights @ grid.flatten(1)).reshape(patches.shape[0], -1, *grid.shape[1:])
        tokens = (patches + column_weights[:, None] @ rows).flatten(1, 2)
        if prefixes := [x for x in (model.cls_token, model.reg_token) if x is not None]:
            prefix = torch.cat(prefixes, dim=1)
            if embedded_prefix_count:
                prefix = prefix + model.pos_embed[:, :embedded_prefix_count]
            tokens = torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return model.norm_pre(tokens)


def _compute_bicubic_weights(content_mask: Tensor, source_length: int) -> Tensor:
    """Return (N, L, source_length) weights that resize to each length in (N, L) `content_mask`.

    `F.interpolate` takes one size for the batch, and reading the sizes would synchronize.
    """
    content = content_mask.float()
    scales = content.sum(dim=1, keepdim=True).reciprocal() * float(source_length)
    centers = (content.cumsum(dim=1) - 0.5) * scales
    source_centers = torch.arange(int(source_length), device=content.device).float() + 0.5
    x = (source_centers - centers[..., None]).abs() / scales[..., None].clamp(min=1)
    a = _CUBIC_COEFFICIENT
    inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    weights = torch.where(x < 1, inner, outer) * (x < 2)
    return weights / weights.sum(dim=2, keepdim=True)
