"""Instance norm for channels-last feature maps on a CPU, using the batch norm kernel.

The channels-last kernel of group norm loses precision on nearly constant inputs, and its backward
pass is ten times slower.
"""

from typing import Any

import torch
from torch import Tensor


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize (N, C, H, W) `x` with H * W > 1, then apply the (C,) `weight` and `bias`."""
    return _run_forward(x, weight, bias, eps)[0]


@torch.library.custom_op("erpn::instance_norm", mutates_args=())
def _run_forward(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and the (N, C) means and inverse standard deviations."""
    results = [
        torch.native_batch_norm(image, weight, bias, None, None, True, 0, eps)
        for image in x.split(1)
    ]
    outputs, means, inverse_stds = zip(*results, strict=True)
    return _concatenate_images(outputs), torch.stack(means), torch.stack(inverse_stds)


@torch.library.custom_op("erpn::instance_norm_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, means: Tensor, inverse_stds: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    results = [
        torch.ops.aten.native_batch_norm_backward(
            image_grad, image, weight, None, None, mean, inverse_std, True, eps, [True] * 3
        )
        for image_grad, image, mean, inverse_std in zip(
            grad_output.split(1), x.split(1), means, inverse_stds, strict=True
        )
    ]
    input_grads, weight_grads, bias_grads = zip(*results, strict=True)
    return (
        _concatenate_images(input_grads),
        torch.stack(weight_grads).sum(dim=0),
        torch.stack(bias_grads).sum(dim=0),
    )


def _concatenate_images(images: tuple[Tensor, ...]) -> Tensor:
    return images[0] if len(images) == 1 else torch.cat(images)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, ctx.eps = inputs
    ctx.save_for_backward(x, weight, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_run_backward(grad_output, *ctx.saved_tensors, ctx.eps), None


_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)
