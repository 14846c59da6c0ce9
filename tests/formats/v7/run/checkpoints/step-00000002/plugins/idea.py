"""One part of each kind that a plugin can add. docs/plugins.md explains them."""


def register(parts):
    parts.value_rule("gated", gated, start=0.0, per_channel=True)
    parts.table_index("skipgram", skipgram)
    parts.optimizer("lion", lion)
    parts.schedule("inverse_sqrt", inverse_sqrt)


def gated(context, memory, weight):
    """The key gates each channel of the memory. It starts as V = K + M."""
    return context + 2 * (context * weight).sigmoid() * memory


def skipgram(ngram):
    """Only the newest and the oldest token choose the row."""
    return ngram[..., 0] * 1_000_003 + ngram[..., -1]


def lion(gradient, state):
    """Chen et al. 2023, arXiv 2302.06675."""
    beta1, beta2 = state.betas
    update = gradient.lerp(state.exp_avg, beta1).sign()
    state.exp_avg.lerp_(gradient, 1 - beta2)
    return update


def inverse_sqrt(step, warmup_steps, total_steps):
    peak_step = max(warmup_steps, 1)
    return min(step / peak_step, (peak_step / step) ** 0.5)
