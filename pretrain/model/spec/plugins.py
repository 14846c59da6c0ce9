"""What plugins register, by name. docs/how-to/plugins.md describes each kind of part."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from pretrain.model.mixes import Mix

if TYPE_CHECKING:  # configs are checked against this file without importing torch
    from torch import Tensor

VALUE_RULE, TABLE_INDEX, OPTIMIZER, SCHEDULE = "value rule", "table index", "optimizer", "schedule"
MIXER, FEED_FORWARD = "mixer", "feed-forward"


class OptimizerState(NamedTuple):
    """What an optimizer is given beside the gradient. Both tensors start at zero, and are saved with the run."""

    exp_avg: "Tensor"
    exp_avg_sq: "Tensor"
    # Counts this update too, so it starts at 1.
    step: int
    betas: tuple[float, float]
    eps: float


class UpdateRule(NamedTuple):
    elementwise: "Callable[[Tensor, OptimizerState], Tensor]"
    whole_matrices: "Callable[[Tensor], Tensor] | None"


class LayerPlugin(NamedTuple):
    # Takes the model's shape, and returns a torch module.
    make: Callable[[Any], Any]
    reach: int = 0
    cached: bool = True


class Parts:
    """The argument of a plugin's `register`."""

    def __init__(self) -> None:
        self.by_name: dict[tuple[str, str], Any] = {}

    def value_rule(
        self,
        name: str,
        combine: "Callable[[Tensor, Tensor, Tensor], Tensor]",
        *,
        start: float | None = None,
        per_channel: bool = False,
        linear: bool = False,
    ) -> None:
        self._add(VALUE_RULE, name, combine, Mix(combine, None if start is None else float(start), per_channel, linear))

    def mixer(self, name: str, make: Callable[[Any], Any], *, reach: int = 0, cached: bool = True) -> None:
        self._add(MIXER, name, make, LayerPlugin(make, int(reach), bool(cached)))

    def feed_forward(self, name: str, make: Callable[[Any], Any]) -> None:
        self._add(FEED_FORWARD, name, make, LayerPlugin(make))

    def table_index(self, name: str, row_of: "Callable[[Tensor], Tensor]") -> None:
        self._add(TABLE_INDEX, name, row_of, row_of)

    def optimizer(
        self,
        name: str,
        update: "Callable[[Tensor, OptimizerState], Tensor]",
        *,
        whole_matrices: "Callable[[Tensor], Tensor] | None" = None,
    ) -> None:
        self._add(OPTIMIZER, name, update, UpdateRule(update, whole_matrices))

    def schedule(self, name: str, share_of_peak: Callable[[float, int, int], float]) -> None:
        self._add(SCHEDULE, name, share_of_peak, share_of_peak)

    def _add(self, kind: str, name: str, function: object, part: object) -> None:
        if not (isinstance(name, str) and name and callable(function)):
            raise TypeError(f"the {kind} needs a name and then a function")
        if (kind, name) in self.by_name:
            raise ValueError(f"the {kind} {name!r} is registered twice")
        self.by_name[kind, name] = part


# A model takes its parts from here when it is built, so loading another plugin later does not change it.
LOADED = Parts()


def loaded_part(kind: str, name: str) -> Any:
    if (kind, name) not in LOADED.by_name:
        raise ValueError(f"The {kind} {name!r} is not built in, and no plugin that registers it has been loaded.")
    return LOADED.by_name[kind, name]
