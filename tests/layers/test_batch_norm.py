import torch
from torch import nn

from erpn_d2.layers.batch_norm import BatchNorm


def test_training_matches_torch(device):
    x, results = torch.randn(2, 3, 4, 5, device=device, requires_grad=True), []
    for norm in BatchNorm(3, device=device), nn.BatchNorm2d(3, device=device):
        output = norm(x)
        gradients = torch.autograd.grad(output.sin().sum(), [x, norm.weight])
        results.append([output, *gradients, norm.running_mean, norm.running_var])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_single_value_uses_the_running_statistics():
    norm, x = BatchNorm(3), torch.randn(1, 3, 1, 1)
    torch.testing.assert_close(norm(x), x, atol=1e-4, rtol=0)
    assert (norm.running_var == 1).all()
