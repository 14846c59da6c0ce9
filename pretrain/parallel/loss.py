"""Vocabulary-parallel cross-entropy, computed for a chunk of tokens at a time."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup


def _widened(logits: Tensor, real: int) -> Tensor:
    wide = logits.float()
    if real == logits.shape[1]:
        return wide
    return wide.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= real, -torch.inf)


def _statistics(logits: Tensor, local_targets: Tensor, real: int) -> Tensor:
    """Log-sum-exp of this rank's logits, and the target's logit where this rank has it."""
    owned = (local_targets >= 0) & (local_targets < real)
    chosen = logits.gather(1, (local_targets * owned)[:, None])[:, 0].float()
    return torch.stack([_widened(logits, real).logsumexp(1), chosen * owned])


def _to_probabilities(logits: Tensor, normaliser: Tensor, weights: Tensor, real: int) -> None:
    """The softmax, computed in place and multiplied by each token's weight."""
    logits.copy_(_widened(logits, real).sub_(normaliser[:, None]).exp_().mul_(weights[:, None]))


def _add_into(total: Tensor, term: Tensor) -> None:
    """Compiled, this widens `term` on the way, where a CPU's own kernel makes an fp32 copy first."""
    total.add_(term)


class ChunkedLoss:
    """Computes both gradients while a chunk's logits exist, so that none are kept for a backward pass."""

    def __init__(
        self,
        head: nn.Module,
        first_id: int,
        real_rows: int,
        group: ProcessGroup,
        chunk_tokens: int,
        compiled: bool,
        z_loss: float = 0.0,
    ) -> None:
        """The gradients include those of `z_loss`·(log Σ exp logits)². The losses are the cross-entropy alone."""
        self._z_loss = z_loss
        self._head, self._first_id, self._real = head, first_id, real_rows
        self._group, self._chunk_tokens = group, chunk_tokens
        self._logits = torch.empty(0)
        self._statistics = torch.compile(_statistics, dynamic=False) if compiled else _statistics
        self._to_probabilities = torch.compile(_to_probabilities, dynamic=False) if compiled else _to_probabilities
        self._add_into = torch.compile(_add_into, dynamic=False) if compiled else _add_into

    @property
    def _weight(self) -> Tensor:
        return self._head.get_parameter("weight")

    @torch.no_grad()
    def per_token(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's loss. Negative targets are masked."""
        chunks = zip(self._split(hidden), self._split(targets), strict=True)
        return torch.cat([self._chunk(part, wanted)[0] for part, wanted in chunks]).view_as(targets)

    @torch.no_grad()
    def per_token_and_hits(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Also whether each target has the highest logit. Both are flat."""
        losses, hits = [], []
        for part, wanted in zip(self._split(hidden), self._split(targets), strict=True):
            loss, logits, normaliser = self._chunk(part, wanted)
            highest = _widened(logits, self._real).amax(1)
            dist.all_reduce(highest, dist.ReduceOp.MAX, self._group)
            losses.append(loss)
            hits.append(loss <= normaliser - highest)
        return torch.cat(losses), torch.cat(hits)

    @torch.no_grad()
    def total_and_gradient(self, hidden: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the gradient of `scale` times it for `hidden`. The weight's is added to its `grad`."""
        hidden_gradient = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
        losses = []
        for part, wanted, out in zip(*map(self._split, (hidden, targets, hidden_gradient)), strict=True):
            loss, logits, normaliser = self._chunk(part, wanted)
            losses.append(loss.sum(dtype=torch.float64))
            self._to_gradient(logits, normaliser, wanted, (wanted >= 0) * scale)
            torch.mm(logits, self._weight, out=out)
            self._add_weight_gradient(logits.T, part)
        if self._group.size() > 1:
            dist.all_reduce(hidden_gradient, group=self._group)
        return torch.stack(losses).sum(), hidden_gradient

    def _add_weight_gradient(self, left: Tensor, right: Tensor) -> None:
        if (total := self._weight.grad) is None:  # it is frozen
            return
        if left.dtype == torch.float32:
            total.addmm_(left, right)
        elif left.is_cuda:
            # cuBLAS adds a bf16 product into fp32 as it computes it, which spares each chunk a pass over the total.
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        else:
            self._add_into(total, left @ right)

    def _to_gradient(self, logits: Tensor, normaliser: Tensor, targets: Tensor, weights: Tensor) -> None:
        local = targets - self._first_id
        owned = (local >= 0) & (local < self._real)
        entries = torch.arange(len(targets), device=targets.device), local * owned
        # The target's entry is worked out apart, in fp32: bf16 could not tell a probability near 1 from 1.
        z_factor = 1 + 2 * self._z_loss * normaliser
        at_target = (logits[entries].float() - normaliser).exp() * (self._real > 0) * z_factor - owned.float()
        self._to_probabilities(logits, normaliser, weights * z_factor, self._real)
        # Not scatter_, which on a CPU copies all of a bf16 tensor to fp32 and back.
        logits[entries] = (at_target * weights).to(logits.dtype)

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.flatten(0, 1).split(self._chunk_tokens)

    def _chunk(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # One buffer for all chunks: a CPU would fault each new one in, page by page.
        if len(self._logits) < len(hidden):
            self._logits = hidden.new_empty(len(hidden), len(self._weight))
        logits = torch.mm(hidden, self._weight.T, out=self._logits[: len(hidden)])
        normaliser, chosen = statistics = self._statistics(logits, targets - self._first_id, self._real)
        if self._group.size() > 1:
            everyone = statistics.new_empty(self._group.size() * 2, len(targets))
            dist.all_gather(list(everyone.split(2)), statistics, group=self._group)
            normaliser, chosen = everyone[0::2].logsumexp(0), everyone[1::2].sum(0)
        return torch.where(targets >= 0, normaliser - chosen, 0), logits, normaliser
