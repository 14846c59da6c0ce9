import pytest
import torch

from tests.support.small import VARIANTS

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make gpu-check`")
BF16 = "train.precision=bf16"
MUON = ["optimizer.name=muon", "optimizer.z_loss=0.01", *VARIANTS["wide_heads_tied"]]
