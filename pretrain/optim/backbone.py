"""The backbone's optimizer. Its state is sharded as in ZeRO-1, and its collectives overlap with computation.

DeepSpeed's ZeRO-3 would free every weight after a step and gather each again with a collective of its own.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pretrain.checkpoint.slices import KINDS
from pretrain.config.layout import MATRIX_BUCKETS
from pretrain.config.schema import OptimizerConfig
from pretrain.model.spec.roles import OptimizerGroup, SumOver
from pretrain.optim.buckets import Bucket, Operand, split_evenly
from pretrain.optim.muon import Muon
from pretrain.optim.norms import clip_factor, squared_norm
from pretrain.optim.optimizers import build_adamw, set_learning_rate, takes_adamw
from pretrain.optim.plugin_optimizer import PluginOptimizer
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.optim.whole_matrices import MatrixShard

# These share a bucket of their own. A step needs them first, and their gradients are the last to be complete.
FIRST_BUCKET_GROUPS = (OptimizerGroup.VECTOR, OptimizerGroup.INPUT_EMBEDDING)


class BackboneOptimizer(ShardedOptimizer):
    def __init__(
        self,
        operands: Sequence[Operand],
        config: OptimizerConfig,
        data_ranks: ProcessGroup,
        summing_ranks: Mapping[SumOver, ProcessGroup],
    ) -> None:
        """`operands` are in the order of the forward pass."""
        self._clip, self._summing_ranks = config.clip, summing_ranks
        first: list[Operand] = []
        matrices: list[Operand] = []
        for operand in operands:
            (first if operand.weights[0].role.optimizer_group in FIRST_BUCKET_GROUPS else matrices).append(operand)
        self._buckets = [Bucket(run, data_ranks) for run in (first, *split_evenly(matrices, MATRIX_BUCKETS))]
        self.weights = [weight for bucket in self._buckets for weight in bucket.weights]
        self._frozen = [weight for weight in self.weights if weight.frozen]
        self._bucket_of = {weight.parameter: bucket for bucket in self._buckets for weight in bucket.weights}
        self._masters = {w.name: self._bucket_of[w.parameter].master_shard(w) for w in self.weights}
        shards = [self._as_shard(weight) for weight in self.weights if not weight.frozen]
        self._optimizers: list[torch.optim.Optimizer] = []
        self._adam_state: dict[Tensor, dict[str, Tensor]] = {}
        if for_adam := [shard for shard in shards if takes_adamw(config, shard)]:
            adam = build_adamw(config, for_adam, cpu_adam=False)
            for shard in for_adam:
                adam.state[shard.parameter] = {kind: torch.zeros_like(shard.parameter) for kind in KINDS[1:]}
            self._optimizers, self._adam_state = [adam], adam.state
        if others := [shard for shard in shards if not takes_adamw(config, shard)]:
            self._optimizers.append(self._matrix_optimizer(others, config, operands[0].parameter.dtype))
        self._state = {master: state for optimizer in self._optimizers for master, state in optimizer.state.items()}
        self.set_update_count(0)

        self._written_by_caller: set[nn.Parameter] = set()
        # During a step's last backward pass: what each bucket still waits for. A bucket leaves once it is reducing.
        self._awaited: dict[Bucket, set[nn.Parameter]] = {}
        for bucket in self._buckets:
            for parameter, members in bucket.operands:
                parameter.requires_grad_(not all(weight.frozen for weight in members))
                if parameter.requires_grad:
                    add = functools.partial(self._accumulate, bucket, bucket.gradient(parameter))
                    parameter.register_post_accumulate_grad_hook(add)

    def gradient_buffer(self, parameter: nn.Parameter) -> Tensor:
        """For a caller that adds the parameter's gradient itself, before each backward pass."""
        self._written_by_caller.add(parameter)
        return self._bucket_of[parameter].gradient(parameter)

    def wait_before(self, module: nn.Module) -> None:
        """Makes `module` wait until its own weights have been gathered. Later ones travel while it computes."""
        buckets = dict.fromkeys(self._bucket_of[p] for p in module.parameters() if p in self._bucket_of)
        module.register_forward_pre_hook(lambda *_: _wait_for(buckets))

    def wait(self) -> None:
        _wait_for(self._buckets)

    def reduce_as_ready(self) -> None:
        """Call this before a step's last backward pass. Buckets then travel while earlier layers still compute."""
        self._awaited = {
            bucket: {operand for operand, _ in bucket.operands if operand.requires_grad} - self._written_by_caller
            for bucket in reversed(self._buckets[1:])
        }
        self._reduce_ready_buckets()

    def finish_reducing(self) -> None:
        for bucket in (*self._awaited, self._buckets[0]):
            bucket.start_reducing()
        self._awaited = {}
        self.wait()
        # The head has a gradient all the same, and so has a matrix that is fused with one that trains.
        for weight in self._frozen:
            self._bucket_of[weight.parameter].gradient_shard(weight, weight).zero_()
        for group in dict.fromkeys(self._summing_ranks.values()):
            if group.size() > 1:
                self._sum_over(group, [w for w in self.weights if self._summing_ranks.get(w.role.sum_over) is group])

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of a sum over all ranks in which every value counts once."""
        terms = [torch.zeros((), dtype=torch.float64, device=self.weights[0].parameter.device)]
        for bucket in self._buckets:
            for primary, members in itertools.groupby(bucket.weights, lambda weight: weight.placement.primary):
                if primary and (run := list(members)):
                    terms.append(squared_norm(bucket.gradient_shard(run[0], run[-1])))
        return torch.stack(terms).sum()

    def step(self, lr: float, grad_norm: float) -> None:
        """It does not wait for the new weights to arrive from the other ranks."""
        if (factor := clip_factor(grad_norm, self._clip)) < 1:
            for bucket in self._buckets:
                bucket.scale_gradients(factor)
        for optimizer in self._optimizers:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        for bucket in self._buckets:
            bucket.start_gathering()

    def zero_gradients(self) -> None:
        for bucket in self._buckets:
            bucket.zero_gradients()

    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        master, start = self._masters[weight.name]
        return (master if kind == "weights" else self._state[master][kind]), start

    def kinds_of(self, weight: Weight) -> Sequence[str]:
        return ["weights", *(kind for kind in KINDS if kind in self._state.get(self._masters[weight.name][0], ()))]

    def set_update_count(self, updates: int) -> None:
        for master, state in self._adam_state.items():
            state["step"] = torch.tensor(float(updates), device=master.device)
        for optimizer in self._optimizers:
            if isinstance(optimizer, PluginOptimizer):
                optimizer.updates = updates

    def copy_master_weights(self) -> None:
        for bucket in self._buckets:
            bucket.start_gathering()
        self.wait()

    def _matrix_optimizer(
        self, shards: Sequence[Weight], config: OptimizerConfig, dtype: torch.dtype
    ) -> torch.optim.Optimizer:
        masters = [shard.parameter for shard in shards]
        parts = [MatrixShard(shard.placement, self._masters[shard.name][1], len(shard.parameter)) for shard in shards]
        return Muon(masters, parts, config, dtype) if config.name == "muon" else PluginOptimizer(masters, parts, config)

    def _as_shard(self, weight: Weight) -> Weight:
        master, _ = self._masters[weight.name]
        # An optimizer passes over a weight of which this rank owns nothing.
        master.grad = self._bucket_of[weight.parameter].gradient_shard(weight, weight) if len(master) else None
        return weight._replace(parameter=master)  # type: ignore[arg-type]

    def _accumulate(self, bucket: Bucket, total: Tensor, parameter: nn.Parameter) -> None:
        """Micro-batches are summed in fp32, whatever the parameter's dtype."""
        assert parameter.grad is not None
        total.add_(parameter.grad)
        parameter.grad = None
        if bucket in self._awaited:
            self._awaited[bucket].remove(parameter)
            self._reduce_ready_buckets()

    def _reduce_ready_buckets(self) -> None:
        """In a fixed order, since a part may finish its gradients in another order on each rank."""
        for bucket in list(itertools.takewhile(lambda bucket: not self._awaited[bucket], self._awaited)):
            del self._awaited[bucket]
            bucket.start_reducing()

    def _sum_over(self, group: ProcessGroup, weights: Sequence[Weight]) -> None:
        """One collective for all `weights`. The ranks of `group` own the same part of each."""
        shards = [self._bucket_of[weight.parameter].gradient_shard(weight, weight) for weight in weights]
        if shards := [shard for shard in shards if len(shard)]:
            total = torch.cat(shards)
            dist.all_reduce(total, group=group)
            torch.split_with_sizes_copy(total, [len(shard) for shard in shards], out=shards)


def _wait_for(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.wait()
