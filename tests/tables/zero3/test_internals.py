import inspect
import re
from pathlib import Path

import deepspeed.ops
import pytest
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from pretrain.tables.zero3 import internals
from pretrain.tables.zero3.internals import OFFLOAD_NAMES, OPTIMIZER_NAMES, OTHER_NAMES, Zero3
from tests.support.commands import ROOT

ADVICE = "DeepSpeed has changed. Update pretrain/tables/zero3/internals.py."


@pytest.mark.parametrize("name", OPTIMIZER_NAMES | OFFLOAD_NAMES)
def test_the_optimizer_still_has_the_name(name):
    spelt = name.removeprefix("_DeepSpeedZeroOptimizer_Stage3")
    assert f"self.{spelt}" in inspect.getsource(DeepSpeedZeroOptimizer_Stage3), ADVICE


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_deepspeed_still_sets_the_name(name):
    sources = "".join(map(inspect.getsource, (partition_parameters, DeepSpeedCPUAdam, deepspeed.ops)))
    assert re.search(rf'\.{name} = |"{name}"\] = ', sources), ADVICE


def test_the_names_with_reasons_are_the_names_in_use():
    used = set(re.findall(r"\b_zero\.(\w+)", Path(internals.__file__).read_text()))
    assert used == {*OPTIMIZER_NAMES, *OFFLOAD_NAMES}


def test_a_missing_name_is_said_plainly():
    with pytest.raises(RuntimeError, match=r"no longer has .*grad_position"):
        Zero3(object(), None, on_host=False)


def test_no_other_module_reaches_in():
    names = {*OPTIMIZER_NAMES, *OFFLOAD_NAMES, *OTHER_NAMES, "ds_status", "deepspeed.runtime"}
    files = [file.name for file in (ROOT / "pretrain").rglob("*.py") if any(name in file.read_text() for name in names)]
    assert files == ["internals.py"]
