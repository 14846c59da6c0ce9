import pytest
import torch

from pretrain.config.load import load_config
from pretrain.model.spec.counts import block_matrix_shapes
from pretrain.optim.muon import orthogonalize
from pretrain.optim.whole_matrices import choose_owners


@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (64, 64)])
def test_the_bf16_iteration_is_as_exact_as_torchs(shape):
    gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights = [torch.zeros(shape, requires_grad=True) for _ in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.float()
    torch.optim.Muon(weights, lr=1, momentum=0).step()
    theirs = -torch.stack(weights).detach() / max(1, shape[0] / shape[1]) ** 0.5
    exact, ours = orthogonalize(gradients.double()), orthogonalize(gradients)
    assert ours.dtype == torch.bfloat16
    assert (theirs - exact).norm() < 0.05 * exact.norm()
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalize(torch.zeros(1, 4, 6)).any()


def test_a_node_shares_the_work_evenly():
    shapes = block_matrix_shapes(load_config("ma_2048_20B").model.architecture)
    owners = choose_owners(shapes, 8)
    shares = {tuple(sorted(shape for shape, owner in zip(shapes, owners, strict=True) if owner == n)) for n in range(8)}
    assert len(shares) == 1
