"""The kernel is used only for the kinds of step on which it has agreed with plain torch, on that very GPU."""

import torch
from torch import Tensor
from transformers.utils import logging

from pretrain.hf.model.recall import paired, unpaired
from pretrain.hf.model.recall_kernel import Step, can_take, weighted_keys_and_rows
from pretrain.model.norm import rms_norm
from pretrain.model.rope import Rotation, rotate

logger = logging.get_logger("transformers")

# Several stretches, the last of them partly filled.
TRIAL_TOKENS, TRIAL_ROWS = 301, 50
# Of the largest result, in roundings of the keys' dtype.
ROUNDINGS = 4

VERDICTS: dict[tuple[object, ...], bool] = {}


def is_trusted(step: Step) -> bool:
    if not can_take(step):
        return False
    kind = step.keys.device, step.keys.dtype, step.queries.shape[1:], step.mask is None, step.norm_weight is None
    if kind not in VERDICTS:
        trial = trial_like(step)
        try:
            error = disagreement(trial)
            problem = None if error <= tolerance(step.keys.dtype) else f"it is off by {error:.1g} of the result"
        except Exception as failure:  # whatever Triton or the driver raises
            problem = f"it failed: {failure}"
        if problem:
            logger.warning(f"MA-Recall decodes without its Triton kernel, because {problem}")
        VERDICTS[kind] = problem is None
    return VERDICTS[kind]


def tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else ROUNDINGS * torch.finfo(dtype).eps


def disagreement(step: Step) -> float:
    found, wanted = torch.stack(weighted_keys_and_rows(step)), torch.stack(plainly(step))
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


def plainly(step: Step) -> tuple[Tensor, Tensor]:
    """In float64, which no setting lowers to TF32."""
    keys = unpaired(step.keys).transpose(1, 2).double()
    scored = keys if step.norm_weight is None else rms_norm(keys, step.norm_weight, step.norm_eps)
    scored = rotate(scored, Rotation(step.cos, step.sin)).permute(0, 2, 3, 1)
    scores = step.queries.double() @ scored * keys.shape[-1] ** -0.5
    weights = (scores if step.mask is None else scores.masked_fill(~step.mask, -torch.inf)).softmax(-1)
    rows = step.rows[step.places[:, : keys.shape[1]]].double()
    return paired(weights @ keys.transpose(1, 2)), weights @ rows.transpose(1, 2)


def trial_like(step: Step) -> Step:
    """Random, from a generator of its own. One sequence's first stretch is all padding."""
    (_, heads, group, head_dim), generator = step.queries.shape, torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(step.keys.device)

    angles, dtype = 9 * drawn(2, TRIAL_TOKENS, 1, head_dim // 2).float(), step.keys.dtype
    mask = torch.arange(TRIAL_TOKENS, device=angles.device) >= angles.new_tensor([0, 150])[:, None, None, None]
    return step._replace(
        queries=drawn(2, heads, group, head_dim).to(dtype),
        keys=drawn(2, heads, TRIAL_TOKENS + 3, head_dim).to(dtype)[:, :, :TRIAL_TOKENS],
        cos=angles.cos(),
        sin=angles.sin(),
        rows=drawn(TRIAL_ROWS, heads, head_dim).to(dtype),
        places=(1000 * drawn(2, TRIAL_TOKENS + 1)).to(step.places.dtype) % TRIAL_ROWS,
        mask=None if step.mask is None else mask,
        norm_weight=None if step.norm_weight is None else (1 + drawn(head_dim) / 4).to(step.norm_weight.dtype),
    )
