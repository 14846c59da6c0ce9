"""A continuation of one prompt."""

import logging

import torch

from pretrain.common.errors import UserError
from pretrain.hf.load import Loaded

log = logging.getLogger(__name__)

# Sampling below this temperature is greedy in effect, and dividing the logits by it may overflow.
GREEDY_BELOW = 1e-5


def continuation(
    loaded: Loaded, prompt: str, max_new_tokens: int, *, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0
) -> str:
    model, tokenizer = loaded.model, loaded.tokenizer
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid UTF-8.") from None
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    loaded.require_positions(longest := ids.shape[1] + max_new_tokens)
    if loaded.context and longest > loaded.context:
        log.warning(
            "The text may reach %d tokens, but the model was trained on sequences of %d.", longest, loaded.context
        )
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature >= GREEDY_BELOW else {}
    torch.manual_seed(seed)
    whole = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=bool(sampling),
        pad_token_id=tokenizer.eos_token_id,
        **sampling,
    )
    # They are decoded together, because a token's leading space is dropped at the start of a text.
    before, after = (tokenizer.decode(part[0], skip_special_tokens=True) for part in (ids, whole))
    return str(after[len(before) :])
