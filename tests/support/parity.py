"""The recipes and bounds that parity tests share."""

from tests.support.small import VARIANTS

TOLERANCE = 1e-5
# Five Newton-Schulz steps multiply a matrix's weakest directions, and the fp32 rounding in them, by 3.4445⁵.
MUON_WEIGHTS_TOLERANCE = 3.4445**5 * 2**-24
RECIPE = [
    "optimizer.schedule=wsd",
    "optimizer.decay_fraction=0.45",
    "optimizer.z_loss=0.01",
    "optimizer.embedding_lr_scale=3",
    "optimizer.table_lr_scale=2",
    "optimizer.table_weight_decay=0.5",
    "optimizer.table_betas=[0.7,0.99]",
]
MUON = [*RECIPE, "optimizer.name=muon", "optimizer.muon_lr=0.015"]
# A linear layer gives a first token (q·k)·v, which the norm turns into a step at q·k = 0. At the default epsilon, one
# fp32 rounding of the starting weights moves even the float64 reference by up to 3e-3. A larger one smooths the step.
SMOOTH = "model.norm_eps=1e-2"


def assert_close(found, muon=True):
    assert found.pop("weights") < (MUON_WEIGHTS_TOLERANCE if muon else TOLERANCE)
    assert max(found.values()) < TOLERANCE, found


# At the other tests' rate, the gradient norm of these models spikes, which magnifies rounding.
EVERY, LATENT = ([*VARIANTS[name], "optimizer.lr=3e-3"] for name in ("every_table", "latent"))
