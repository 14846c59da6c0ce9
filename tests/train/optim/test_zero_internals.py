import inspect

import pytest
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from pretrain.train.optim.zero_internals import OPTIMIZER_NAMES, Zero3
from tests.support.commands import ROOT


@pytest.mark.parametrize("name", [*OPTIMIZER_NAMES, "norm_for_param_grads"])
def test_deepspeed_still_has_the_name(name):
    spelt = name.removeprefix("_DeepSpeedZeroOptimizer_Stage3")
    assert f"self.{spelt}" in inspect.getsource(DeepSpeedZeroOptimizer_Stage3), (
        "update pretrain/train/optim/zero_internals.py"
    )


def test_a_missing_name_is_said_plainly():
    with pytest.raises(RuntimeError, match=r"no longer has .*grad_position"):
        Zero3(object())


def test_no_other_module_reaches_in():
    private = ("ds_tensor", "ds_status", "fp32_partitioned", "averaged_gradients", "deepspeed.runtime")
    files = [
        file.name for file in (ROOT / "pretrain").rglob("*.py") if any(word in file.read_text() for word in private)
    ]
    assert files == ["zero_internals.py"]
