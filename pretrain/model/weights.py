"""Ties each of a module's tensors to its role."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pretrain.model.spec.part import Weight
from pretrain.model.spec.roles import Role

Module = TypeVar("Module", bound=nn.Module)


def declare(module: Module, role: Role, attribute: str = "weight") -> Module:
    """The module keeps the role, because loading and sharding replace the tensor."""
    vars(module).setdefault("roles", {})[attribute] = role
    if (weight := getattr(module, attribute, None)) is not None:
        fill_with_constants(weight, role)
    return module


@torch.no_grad()
def fill_with_constants(weight: Tensor, role: Role) -> bool:
    """Returns whether the role has any to start from."""
    if role.initial_row is not None:
        weight.copy_(weight.new_tensor(role.initial_row))
    elif role.initial_value is not None:
        weight.fill_(role.initial_value)
    return role.initial_row is not None or role.initial_value is not None


class OneWeight(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(weight.shape))
        declare(self, weight.role)


def roles_of(module: nn.Module) -> dict[str, Role]:
    """By the attribute."""
    return vars(module).get("roles", {})


class DeclaredWeight(NamedTuple):
    name: str
    module: nn.Module
    role: Role

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def declared_weights(model: nn.Module) -> list[DeclaredWeight]:
    """Every parameter and buffer of `model`, in the order of definition. One without a role is an error."""
    weights = []
    for prefix, module in model.named_modules():
        for name, _ in (*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)):
            if (role := roles_of(module).get(name.rpartition(".")[2])) is None:
                raise TypeError(f"{name} has no role. List it in its part's spec, or `declare` one.")
            weights.append(DeclaredWeight(name, module, role))
    return weights
