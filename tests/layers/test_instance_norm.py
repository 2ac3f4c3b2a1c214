import pytest
import torch
import torch.nn.functional as F

from erpn_d2.layers.instance_norm import InstanceNorm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(5, 7), (1, 1)])
def test_output_and_gradients_match_definition(device, training, size):
    norm = InstanceNorm(6).to(device, torch.float64).train(training)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(3, 6, *size, device=device, dtype=torch.float64)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    variance, mean = torch.var_mean(x, dim=(2, 3), correction=0, keepdim=True)
    scaled = (x - mean) / (variance + norm.eps).sqrt() * norm.weight[:, None, None]
    actual, expected = norm(x), scaled + norm.bias[:, None, None]
    torch.testing.assert_close(actual, expected)
    inputs, grad_output = [x, *norm.parameters()], torch.randn_like(x)
    gradients = (torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_large_nearly_constant_input_preserves_precision(device):
    x = 5 + 0.01 * torch.randn(1, 32, 150, 200, device=device)
    x, norm = x.contiguous(memory_format=torch.channels_last), InstanceNorm(32).to(device).eval()
    expected = F.instance_norm(x.double()).float()
    torch.testing.assert_close(norm(x), expected, atol=0.01, rtol=0)


def test_identity_state_is_restored_from_state_dict():
    norm, reloaded, x = InstanceNorm(4), InstanceNorm(4), torch.randn(2, 4, 3, 3)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    norm.reset_to_identity()
    reloaded.load_state_dict(norm.state_dict())
    assert torch.equal(norm(x), x)
    assert torch.equal(reloaded(x), x)


def test_group_count_is_restored_from_state_dict():
    norm, x = InstanceNorm(4), torch.randn(2, 4, 3, 3)
    norm.load_state_dict(norm.state_dict() | {"groups": torch.tensor(2)})
    torch.testing.assert_close(norm(x), F.group_norm(x, 2))
