import pytest

from pretrain.common.errors import UserError
from pretrain.config.load import load_config

CANNOT_WORK = {
    "parallel.offload_tables=false": "needs parallel.offload_tables",
    "parallel.table_exchange=whole": "needs parallel.table_exchange 'rows'",
    "optimizer.beta1=0.95": "below optimizer.beta2",
}


@pytest.mark.parametrize(
    ("overrides", "touched"),
    [
        ([], True),
        (["optimizer.eps=1e-8"], False),
        (["optimizer.eps=1e-8", "parallel.table_update=touched"], True),
        (["parallel.table_update=dense"], False),
        (["model.attention=standard", "parallel.table_update=touched", "parallel.offload_tables=false"], False),
        *(([override], False) for override in CANNOT_WORK),
    ],
)
def test_which_update_a_config_gets(overrides, touched):
    assert load_config("ma_2048_20B", overrides).updates_touched_rows == touched


@pytest.mark.parametrize(("override", "reason"), CANNOT_WORK.items())
def test_a_touched_update_that_cannot_work_is_refused_with_the_reason(override, reason):
    with pytest.raises(UserError, match=reason):
        load_config("ma_2048_20B", [override, "parallel.table_update=touched"])
