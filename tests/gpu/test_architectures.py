"""The GPU's kernels for experts and linear attention, against plain torch on the CPU."""

import pytest
import torch

from pretrain.model.delta_rule import Writes, delta_rule
from pretrain.model.feed_forward.experts import grouped_product
from tests.support.gpu import NEEDS_GPU
from tests.support.linear import random_writes

pytestmark = NEEDS_GPU


def assert_agree(function, inputs):
    def results(moved):
        output = function(*(x.requires_grad_() for x in moved))
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        return [x.double().cpu() for x in (output, *torch.autograd.grad(output, moved, gradient))]

    for found, wanted in zip(results([x.cuda() for x in inputs]), results([x.double() for x in inputs]), strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_grouped_products_take_groups_that_are_uneven_or_empty():
    ends = torch.tensor([0, 3, 3, 70, 201, 201], dtype=torch.int32)
    inputs = [torch.randn(201, 128).bfloat16(), torch.randn(6, 64, 128).bfloat16()]
    assert_agree(lambda rows, matrices: grouped_product(rows, matrices, ends.to(rows.device)), inputs)


def test_flash_linear_attention_keeps_documents_apart():
    pytest.importorskip("fla")
    writes, starts = random_writes(tokens=300, head_dim=128)
    inputs = [x.bfloat16() for x in writes[:3]] + [x.float() for x in writes[3:]]
    assert_agree(lambda *own: delta_rule(Writes(*own), starts.to(own[0].device))[0], inputs)
