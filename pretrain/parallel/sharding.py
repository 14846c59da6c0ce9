"""Shards the backbone with torch's FSDP2, whose sharded parameters are the fp32 master weights.

The matrices of one or more blocks are a unit that FSDP gathers and reduces around them. The other weights are also read
outside the blocks: the embedding once a step, the tables' norms once a row, and the head by the loss. They stay
gathered for the whole step.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from pretrain.parallel.cpu_overlap import BackgroundReduceScatter
from pretrain.parallel.groups import ProcessGroups

Result = TypeVar("Result")
# A parameter, by its module and its name there. FSDP replaces the tensor.
Slot = tuple[nn.Module, str]


class _Caller(nn.Module):
    """FSDP acts around a module's forward pass, and this one's is whatever it is given."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(modules)

    def forward(self, function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        return function(*inputs)


class _WholeStep:
    """Weights that stay gathered from `gather` to `release`, and sum their gradients in fp32 meanwhile."""

    def __init__(self, unit: Any, slots: Collection[Slot], device: torch.device) -> None:
        self._unit, self._slots, self._device = unit, slots, device
        self._arrival: Any = None
        unit.set_reshard_after_backward(False)

    def start_gathering(self) -> None:
        self._arrival = self._arrival or self._unit.unshard(async_op=True)

    def gather(self) -> None:
        self.start_gathering()
        self._arrival.wait()

    def zero_gradients(self) -> None:
        trained = self._trained()
        sizes = [weight.numel() for weight in trained]
        for weight, zeros in zip(trained, torch.zeros(sum(sizes), device=self._device).split(sizes), strict=True):
            weight.grad_dtype = torch.float32
            weight.grad = zeros.view_as(weight)

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        """The compiler gives up on a weight whose gradient has another dtype."""
        gradients = [(weight, weight.grad) for weight in self._trained()]
        for weight, _ in gradients:
            weight.grad = None
        yield
        for weight, gradient in gradients:
            weight.grad = gradient

    def reduce(self, wait: bool) -> None:
        """FSDP reduces after a backward pass, so this runs one through nothing. Another call reduces nothing more."""
        self._unit.set_is_last_backward(wait)
        self._unit(torch.zeros((), device=self._device, requires_grad=True).clone).backward()

    def release(self) -> None:
        self._unit.reshard()
        self._arrival = None

    def _trained(self) -> list[torch.Tensor]:
        return [weight for weight in (getattr(*slot) for slot in self._slots) if weight.requires_grad]


class Sharding:
    """A step calls `begin`, then `forward` and `before_backward` for each micro-batch, and then `finish`."""

    def __init__(self, groups: ProcessGroups, dtype: torch.dtype, device: torch.device, keeps_weights: bool) -> None:
        """With `keeps_weights`, a block is gathered and reduced once a step, and not in every pass."""
        self._mesh, self._expert_mesh = groups.backbone_mesh(device), groups.expert_mesh(device)
        self._device, self._keeps_weights = device, keeps_weights
        self._policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._blocks: list[Any] = []
        # The units of the blocks that were added last.
        self._latest: list[Any] = []
        self._head: _WholeStep | None = None
        self._in_background = BackgroundReduceScatter() if keeps_weights and device.type == "cpu" else None

    def add_blocks(
        self, blocks: Sequence[nn.Module], matrices: Collection[Slot], experts: Collection[Slot] = ()
    ) -> Callable[..., Any]:
        """Returns what they must be called through. `experts` are matrices that only some ranks have."""
        frees = not self._keeps_weights
        units = [self._shard(_Caller(blocks), matrices, frees)]
        if experts:
            units.append(self._shard(_Caller(blocks), experts, frees, self._expert_mesh))
        for unit in units:
            # The first unit names itself. By default it would fetch the last one, which ended the previous micro-batch.
            unit.set_modules_to_backward_prefetch(self._latest or [unit])
        if experts and self._latest:
            # FSDP counts on the host running ahead, which routing to other ranks keeps it from.
            self._latest[-1].set_modules_to_forward_prefetch(units)
        self._blocks += units
        self._latest = units
        if not experts:
            return units[0]
        return lambda function, *stream: units[0](functools.partial(units[1], function), *stream)

    def add_rest(self, first: Collection[Slot], head: Collection[Slot]) -> None:
        """Call it last. `head` is empty if the embedding gives the logits."""
        self._root = self._shard(_Caller(self._blocks), (), reshard_after_forward=False)
        self._first = self._whole_step(first)
        if head:
            self._head = unit = self._whole_step(head)
            # It travels while the last unit computes, so that no block's weights queue behind it.
            self._blocks[-1].register_forward_pre_hook(lambda *_: unit.start_gathering())
        # FSDP finishes its set-up in the first forward pass, and may move a shard then.
        with torch.no_grad():
            self._root(tuple)

    def begin(self) -> None:
        self._first.start_gathering()
        for block in self._blocks if self._in_background else ():
            block.unshard(async_op=True)
        self._first.gather()
        if torch.is_grad_enabled():
            self._first.zero_gradients()
        self._head_has_gradient = False

    def forward(self, decode: Callable[[], Result]) -> Result:
        """Runs the blocks. The head is then ready too."""
        with self._first.without_gradients():
            result = self._root(decode)
        if self._head:
            self._head.gather()
            if torch.is_grad_enabled() and not self._head_has_gradient:
                self._head.zero_gradients()
                self._head_has_gradient = True
        return result

    def before_backward(self, is_last: bool) -> None:
        """Call it once the loss has added to the head's gradient."""
        self._root.set_is_last_backward(is_last)
        for unit in self._blocks:
            if self._keeps_weights:
                unit.set_requires_gradient_sync(is_last, recurse=False)
                unit.set_reshard_after_backward(is_last, recurse=False)
            else:
                unit.set_requires_all_reduce(is_last, recurse=False)
        if is_last and self._head:
            self._head.reduce(wait=False)

    def finish(self) -> None:
        """The sharded parameters then have their gradients."""
        for unit in filter(None, (self._head, self._first)):
            unit.reduce(wait=True)
        if self._in_background:
            self._in_background.finish()
        self.release()

    def release(self) -> None:
        """Frees what is gathered, which is stale once the master weights change."""
        for unit in filter(None, (self._head, self._first)):
            unit.release()
        for block in self._blocks:
            block.reshard()

    def _whole_step(self, slots: Collection[Slot]) -> _WholeStep:
        owners = list(dict.fromkeys(module for module, _ in slots))
        unit = self._shard(_Caller(owners), slots, reshard_after_forward=False)
        with torch.no_grad():
            unit(tuple)
        unit.reshard()
        return _WholeStep(unit, slots, self._device)

    def _shard(
        self, module: nn.Module, slots: Collection[Slot], reshard_after_forward: bool, mesh: DeviceMesh | None = None
    ) -> Any:
        mesh = mesh or self._mesh
        others = set(module.parameters()) - {getattr(*slot) for slot in slots}
        unit = fully_shard(
            module,
            mesh=mesh,
            mp_policy=self._policy,
            reshard_after_forward=reshard_after_forward,
            ignored_params=others,
        )
        if mesh.size() > 1:  # the loss is already divided by the tokens of all ranks
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if self._in_background:
            unit.set_custom_reduce_scatter(self._in_background)  # type: ignore[arg-type]
        return unit
