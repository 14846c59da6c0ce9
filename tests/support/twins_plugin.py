"""A plugin whose parts compute what built-in ones do, so that the reference can check them."""

import math

from pretrain.optim.muon import MOMENTUM, orthogonalize


def register(parts):
    parts.value_rule("own_scale", lambda context, memory, gain: context + gain * memory, start=1, linear=True)
    parts.optimizer("own_adamw", adamw)
    parts.optimizer("own_muon", nesterov, whole_matrices=muon)
    parts.schedule("own_cosine", cosine)


def adamw(gradient, state):
    beta1, beta2 = state.betas
    mean = state.exp_avg.lerp_(gradient, 1 - beta1) / (1 - beta1**state.step)
    square = state.exp_avg_sq.lerp_(gradient.square(), 1 - beta2) / (1 - beta2**state.step)
    return mean / (square.sqrt() + state.eps)


def nesterov(gradient, state):
    return gradient.lerp(state.exp_avg.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def muon(updates):
    return orthogonalize(updates) * max(1, updates.shape[1] / updates.shape[2]) ** 0.5


def cosine(step, warmup_steps, total_steps):
    if step <= warmup_steps:
        return step / warmup_steps
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps)))
