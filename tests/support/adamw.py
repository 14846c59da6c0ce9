"""torch's own AdamW and Muon, in one process, on the naive reference model: what every layout must reproduce."""

import functools
import itertools
import math
from unittest import mock

import numpy as np
import torch

from pretrain.config.layout import Layout
from pretrain.config.plugins import use_plugins_of
from pretrain.data.run_data import RunData
from tests.support import reference
from tests.support.small import seeded_weights, small_config


def batch_loss(weights, config, loader, position, size):
    batch = loader.batch(position, size, Layout(1, 1, size, 1), 0)
    inputs, targets = torch.from_numpy(batch.input_ids[0]), torch.from_numpy(batch.targets[0])
    documents = [None] * size if batch.document_starts is None else batch.document_starts[0].cumsum(1).tolist()
    arch = config.model.architecture
    auxiliary, routed = [], {}
    logits = torch.cat(
        [
            reference.logits(weights, arch, ids, own, auxiliary, routed)
            for ids, own in zip(inputs, documents, strict=True)
        ]
    )
    z_loss = config.optimizer.z_loss * logits[targets.flatten() >= 0].logsumexp(1).square().mean()
    unreported, loads = z_loss + sum(losses.sum() for losses in auxiliary) / len(logits), {}
    for router, sequences in routed.items():
        router_logits, scores, is_chosen = map(torch.cat, zip(*sequences, strict=True))
        loads[router] = is_chosen.sum(0).double()
        unreported = unreported + config.optimizer.router_z_loss * router_logits.logsumexp(1).square().mean()
        if arch.balance == "loss":
            mean_shares = (scores / scores.sum(1, keepdim=True)).mean(0)
            unreported = unreported + config.optimizer.balance_loss * weights[f"{router}.load"] @ mean_shares
    return torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1), unreported, loads


def rebalance(weights, loads, config):
    for router, load in loads.items():
        if config.model.balance == "bias":
            weights[f"{router}.choice_bias"] += config.optimizer.balance_rate * torch.sign(load.mean() - load)
        else:
            weights[f"{router}.load"] = load / load.mean()


def rate(config, step):
    settings = config.optimizer
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    floor, last = settings.lr * settings.final_lr_ratio, config.train.steps
    if settings.schedule == "wsd":
        return float(np.interp(step, [last * (1 - settings.decay_fraction), last], [settings.lr, floor]))
    progress = (step - settings.warmup_steps) / (last - settings.warmup_steps)
    return floor + (settings.lr - floor) * (1 + math.cos(math.pi * progress)) / 2


class RowWise(torch.optim.Optimizer):
    """It steps every row, whether it has a gradient or not."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (values,), beta = group["params"], group["betas"][1]
            state = self.state[values]
            state["step"] = state.get("step", 0) + 1
            squares = values.grad.square().mean(1, keepdim=True)
            state["exp_avg_sq"] = beta * state.get("exp_avg_sq", 0) + (1 - beta) * squares
            root = (state["exp_avg_sq"] / (1 - beta ** state["step"])).sqrt()
            values -= group["lr"] * (group["weight_decay"] * values + values.grad / (root + group["eps"]))


def plain_optimizers(weights, settings):
    """It goes by the weights' names, where training goes by their roles."""
    groups, matrices, rowwise = [], [], []
    for name, values in weights.items():
        if not values.requires_grad:
            continue
        is_matrix = values.dim() == 2 and not name.endswith(("taps", "_conv.weight"))
        group = {"params": [values], "weight_decay": settings.weight_decay * is_matrix, "scale": 1.0}
        if name.split(".")[-2] in ("m_proj", "m_ngrams", "table"):
            group["scale"] = settings.table_lr_scale
            group |= {} if settings.table_weight_decay is None else {"weight_decay": settings.table_weight_decay}
            group |= {"betas": settings.table_betas} if settings.table_betas else {}
            if settings.table_optimizer == "rowwise":
                rowwise.append(group)
                continue
        elif "embeddings" in name:
            group["scale"] = settings.embedding_lr_scale
        elif settings.name == "muon" and ".layers." in name and is_matrix:
            matrices.append(group | {"scale": settings.muon_lr / settings.lr})
            continue
        elif ".layers." in name and is_matrix:
            group["scale"] = settings.matrix_lr_scale
        groups.append(group)
    defaults = {"betas": (settings.beta1, settings.beta2), "eps": settings.eps}
    others = ([torch.optim.Muon(matrices)] if matrices else []) + ([RowWise(rowwise, defaults)] if rowwise else [])
    return [torch.optim.AdamW(groups, **defaults), *others]


def unstacked(tensors):
    """torch's Muon takes only matrices, so NAME#N stands for a stack's matrix N."""
    stacks = {f"{name}#{n}": matrix for name, x in tensors.items() if x.dim() == 3 for n, matrix in enumerate(x)}
    return {name: x for name, x in tensors.items() if x.dim() != 3} | stacks


def stacked(tensors):
    groups = {}
    for name, x in tensors.items():
        groups.setdefault(name.partition("#")[0], []).append(x)
    return {name: tensors[name] if name in tensors else torch.stack(group) for name, group in groups.items()}


@functools.cache
def plain_run(*overrides):
    config = small_config(*overrides)
    use_plugins_of(config)
    settings, run_data, size = config.optimizer, RunData(config), config.train.global_batch_size
    start = seeded_weights(config.model.architecture, config.seed)
    weights = {
        name: values.double().requires_grad_(not name.endswith((".load", ".choice_bias")))
        for name, values in unstacked(start).items()
    }
    optimizers = plain_optimizers(weights, settings)
    losses, norms, busiest = [], [], []
    for step in range(1, config.train.steps + 1):
        loss, unreported, loads = batch_loss(stacked(weights), config, run_data.train, (step - 1) * size, size)
        (loss + unreported).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), settings.clip or math.inf).item())
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate(config, step) * group["scale"]
            # torch's Muon iterates in bf16 whatever the weights are. This keeps it in float64.
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                optimizer.step()
            optimizer.zero_grad()
        rebalance(weights, loads, config)
        busiest.append([(load.max() / load.mean()).item() for load in loads.values()])
    state = {f"weights/{name}": values.detach() for name, values in weights.items()}
    kinds = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "momentum_buffer": "exp_avg"}
    for optimizer, (name, values) in itertools.product(optimizers, weights.items()):
        state |= {f"{kinds[key]}/{name}": kept for key, kept in optimizer.state[values].items() if key in kinds}
    validation = batch_loss(stacked(weights), config, run_data.validation, 0, run_data.validation_sequences)[0].item()
    figures = {"losses": losses, "norms": norms, "val_loss": validation, "busiest": busiest}
    return figures | {"state": stacked(state), "start": start}


def deviations(result, expected):
    """The worst relative error of each kind. Weights are compared by their update, since they barely move."""
    worst = {
        name: np.max([abs(a / b - 1) for a, b in zip(result[name], expected[name], strict=True)])
        for name in ("losses", "norms")
    }
    worst["val_loss"] = abs(result["val_loss"] / expected["val_loss"] - 1)
    worst = {name: error if math.isfinite(error) else math.inf for name, error in worst.items()}  # max() skips a NaN
    if "state" not in result:
        return worst
    assert result["state"].keys() == expected["state"].keys()
    for key, wanted in expected["state"].items():
        kind, name = key.split("/")
        origin = expected["start"][name] if kind == "weights" else 0
        # An fp32 weight holds an update only to its own last bit, and a norm weight near 1 moves by little.
        last_bit = torch.finfo(torch.float32).eps * wanted.norm() if kind == "weights" else 0
        overflow = ((result["state"][key] - wanted).norm() - last_bit).clamp(min=0)
        error = (overflow / (wanted - origin).norm().clamp(min=1e-30)).item()
        worst[kind] = max(worst.get(kind, 0.0), error if math.isfinite(error) else math.inf)
    return worst
