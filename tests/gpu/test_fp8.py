"""FP8's real kernels against their emulation."""

import pytest
import torch

from tests.support.gpu import NEEDS_GPU

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("compiled", [False, True])
def test_the_kernels_agree_with_the_emulation(compiled):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs a GPU with FP8")
    from pretrain.parallel.fp8 import fp8_product

    def results(device):
        generator = torch.Generator().manual_seed(0)
        shapes = (2, 64, 256), (512, 256), (2, 64, 512)
        x, weight, gradient = (torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes)
        product = fp8_product(emulate=device == "cpu", compiled=compiled and device == "cuda")
        output = product(x.requires_grad_(), weight.requires_grad_())
        return [result.float().cpu() for result in (output, *torch.autograd.grad(output, (x, weight), gradient))]

    for found, wanted in zip(results("cuda"), results("cpu"), strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()
