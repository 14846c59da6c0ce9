"""The backbone's optimizer. It steps each rank's part of the master weights that FSDP has sharded."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from pretrain.checkpoint.slices import KINDS
from pretrain.config.schema import OptimizerConfig
from pretrain.model.spec.roles import SumOver
from pretrain.optim.muon import Muon
from pretrain.optim.norms import clip_factor, squared_norms
from pretrain.optim.optimizers import build_adamw, set_learning_rate, takes_adamw
from pretrain.optim.plugin_optimizer import PluginOptimizer
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.optim.whole_matrices import MatrixShard
from pretrain.parallel.sharding import Sharding


class Operand(NamedTuple):
    """A parameter that is sharded by its rows: one weight, or several fused ones that lie one above another."""

    parameter: DTensor
    weights: Sequence[Weight]

    def owned_parts(self) -> Iterator[tuple[Weight, slice, int]]:
        """For each weight, its range of this rank's flat shard, and where in the weight that begins."""
        mesh, rows = self.parameter.device_mesh, len(self.parameter)
        rows_before = min(math.ceil(rows / mesh.size(-1)) * mesh.get_local_rank(mesh.ndim - 1), rows)
        start, size = -rows_before * math.prod(self.parameter.shape[1:]), self.parameter.to_local().numel()
        for weight in self.weights:
            stop = start + math.prod(weight.placement.local)
            yield weight, slice(min(max(start, 0), size), min(max(stop, 0), size)), max(-start, 0)
            start = stop


class BackboneOptimizer(ShardedOptimizer):
    def __init__(
        self,
        sharding: Sharding,
        operands: Sequence[Operand],
        config: OptimizerConfig,
        dtype: torch.dtype,
        summing_ranks: Mapping[SumOver, ProcessGroup],
    ) -> None:
        self._sharding, self._clip, self._summing_ranks = sharding, config.clip, summing_ranks
        self.weights = [weight for operand in operands for weight in operand.weights]
        self._masters: dict[str, Tensor] = {}
        self._starts: dict[str, int] = {}
        # By parameter, the trained master weights of which this rank owns anything, and their ranges in its shard.
        self._owned: dict[DTensor, list[tuple[Tensor, slice]]] = {}
        for operand in operands:
            flat, owned = operand.parameter.to_local().detach().view(-1), self._owned.setdefault(operand.parameter, [])
            for weight, span, start in operand.owned_parts():
                self._masters[weight.name], self._starts[weight.name] = flat[span], start
                if span.start < span.stop and not weight.frozen:
                    owned.append((self._masters[weight.name], span))

        shards = [self._as_shard(weight) for weight in self.weights if not weight.frozen]
        self._optimizers: list[torch.optim.Optimizer] = []
        self._adam_state: dict[Tensor, dict[str, Tensor]] = {}
        if for_adam := [shard for shard in shards if takes_adamw(config, shard)]:
            adam = build_adamw(config, for_adam, cpu_adam=False)
            for shard in for_adam:
                adam.state[shard.parameter] = {kind: torch.zeros_like(shard.parameter) for kind in KINDS[1:]}
            self._optimizers, self._adam_state = [adam], adam.state
        if others := [shard for shard in shards if not takes_adamw(config, shard)]:
            self._optimizers.append(self._matrix_optimizer(others, config, dtype))
        self._state = {master: state for optimizer in self._optimizers for master, state in optimizer.state.items()}
        self.set_update_count(0)

    @torch.no_grad()
    def take_gradients(self) -> None:
        """From the sharded parameters. An optimizer passes over a weight of which this rank owns nothing."""
        for parameter, owned in self._owned.items():
            if owned:
                assert isinstance(parameter.grad, DTensor)
                flat = parameter.grad.to_local().view(-1)
                if flat.is_cuda:  # FSDP allocated it on a stream of its own
                    flat.record_stream(torch.cuda.current_stream())
                for master, span in owned:
                    master.grad = flat[span]
            parameter.grad = None
        for group in dict.fromkeys(self._summing_ranks.values()):
            if group.size() > 1:
                self._sum_over(group, [w for w in self.weights if self._summing_ranks.get(w.role.sum_over) is group])

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of a sum over all ranks in which every value counts once."""
        counted = self._gradients([weight for weight in self.weights if weight.placement.primary])
        return squared_norms(counted, self._masters[self.weights[0].name].device)

    def step(self, lr: float, grad_norm: float) -> None:
        if (factor := clip_factor(grad_norm, self._clip)) < 1 and (gradients := self._gradients(self.weights)):
            torch._foreach_mul_(gradients, factor)
        for optimizer in self._optimizers:
            set_learning_rate(optimizer, lr)
            optimizer.step()

    def drop_gradients(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        master = self._masters[weight.name]
        return (master if kind == "weights" else self._state[master][kind]), self._starts[weight.name]

    def kinds_of(self, weight: Weight) -> Sequence[str]:
        return ["weights", *(kind for kind in KINDS if kind in self._state.get(self._masters[weight.name], ()))]

    def set_update_count(self, updates: int) -> None:
        for master, state in self._adam_state.items():
            state["step"] = torch.tensor(float(updates), device=master.device)
        for optimizer in self._optimizers:
            if isinstance(optimizer, PluginOptimizer):
                optimizer.updates = updates

    def copy_master_weights(self) -> None:
        self._sharding.release()

    def _matrix_optimizer(
        self, shards: Sequence[Weight], config: OptimizerConfig, dtype: torch.dtype
    ) -> torch.optim.Optimizer:
        masters = [shard.parameter for shard in shards]
        parts = [MatrixShard(shard.placement, self._starts[shard.name], len(shard.parameter)) for shard in shards]
        return Muon(masters, parts, config, dtype) if config.name == "muon" else PluginOptimizer(masters, parts, config)

    def _as_shard(self, weight: Weight) -> Weight:
        return weight._replace(parameter=self._masters[weight.name])  # type: ignore[arg-type]

    def _gradients(self, weights: Sequence[Weight]) -> list[Tensor]:
        return [gradient for weight in weights if (gradient := self._masters[weight.name].grad) is not None]

    def _sum_over(self, group: ProcessGroup, weights: Sequence[Weight]) -> None:
        """One collective for all `weights`. The ranks of `group` own the same part of each."""
        if shards := self._gradients(weights):
            total = torch.cat(shards)
            dist.all_reduce(total, group=group)
            torch.split_with_sizes_copy(total, [len(shard) for shard in shards], out=shards)
