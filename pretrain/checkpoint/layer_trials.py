"""Tries a plugin's mixer or feed-forward on samples, for whatever would make its result depend on the layout."""

import torch
from torch import Tensor

from pretrain.model.context import Context, training_contexts
from pretrain.model.from_plugin import PluginModule
from pretrain.model.layers import Layers
from pretrain.model.part import Place
from pretrain.model.rope import Rotation
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.part import Cache
from pretrain.model.spec.plugin_parts import PluginPart

# Longer than the usual chunks of a scan, and cut away from their edges.
TOKENS, CUTS = 300, (1, 6, 21, 45, 110, 203, 298)


def try_layer(spec: PluginPart, block: BlockSpec) -> None:
    """Raises an error that names the rule which it breaks."""
    module, noise = _as_training_builds_it(spec), torch.Generator().manual_seed(0)
    x, other = torch.randn(2, 2, TOKENS, spec.shape.hidden_size, generator=noise)
    [whole] = training_contexts([block], x)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    output, loss = module(x.clone(), {}, whole)
    if output.shape != x.shape or loss.shape != x.shape[:2]:
        raise TypeError("it must return a tensor like its input, and any auxiliary loss as [batch, tokens]")
    if not (output.isfinite().all() and loss.isfinite().all()):
        raise ValueError("it returned values that are not finite")
    if not torch.equal(output, module(x.clone(), {}, whole)[0]):
        raise ValueError("it must give the same result for the same input, so it can have no dropout")
    if changed := [name for name, tensor in module.state_dict().items() if not torch.equal(before[name], tensor)]:
        raise ValueError(f"it must not change {changed[0].removeprefix('part.')}")

    def require_unaffected(kept: slice, context: Context, rule: str) -> None:
        """Everything but those tokens of the first sequence is replaced."""
        changed = other.clone()
        changed[0, kept] = x[0, kept]
        results = module(changed, {}, context), module(x.clone(), {}, context)
        for what, found, wanted in zip(("output", "auxiliary loss"), *results, strict=True):
            if not torch.allclose(found[0, kept], wanted[0, kept], rtol=1e-4, atol=1e-5):
                raise ValueError(f"a token's {what} {rule}")

    for cut in CUTS:
        require_unaffected(slice(cut), whole, "must depend on neither later tokens nor other sequences")
    cut = CUTS[-3]
    if spec == block.feed_forward:
        require_unaffected(slice(cut, cut + 1), whole, "must depend on no other token, in a feed-forward")
    boundaries = torch.tensor([0, cut, TOKENS, TOKENS + cut, 2 * TOKENS], dtype=torch.int32)
    depth = torch.cat([torch.arange(cut), torch.arange(TOKENS - cut)])[None]
    [two_documents] = training_contexts([block], x, boundaries=boundaries, depth=depth)
    rule = "must not depend on padding or an earlier document, so start again where context.depth is 0"
    if spec.why_not_cache(Cache.KV) is None:
        _require_steps_agree(module, x)
    require_unaffected(slice(cut, None), two_documents, rule)


def _require_steps_agree(module: PluginModule, x: Tensor) -> None:
    """A cached step has one token and its context. With a context that reaches nothing, it must equal the whole."""

    def alone(inputs: Tensor, depth: Tensor) -> Tensor:
        rotation = Rotation(torch.ones(1), torch.zeros(1))
        return module(inputs, {}, Context(rotation, _Blind(), _Blind(depth)))[0]  # type: ignore[arg-type]

    depth = torch.arange(TOKENS)[None]
    if not torch.allclose(alone(x, depth)[:, -1:], alone(x[:, -1:], depth[:, -1:]), rtol=1e-3, atol=1e-4):
        raise ValueError("it reads other tokens without context.earlier or context.attend, so it needs cached=False")


class _Blind:
    def __init__(self, depth: Tensor | None = None) -> None:
        self.depth = depth

    def extend(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first, second

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q + (k + v).mean(2, keepdim=True)

    def earlier(self, x: Tensor, distances: list[int], owner: str) -> list[Tensor]:
        return [x] * len(distances)


def _as_training_builds_it(spec: PluginPart) -> PluginModule:
    built, noise = spec.instance(), torch.Generator().manual_seed(1)
    tensors = dict(built.named_parameters(remove_duplicate=False)) | dict(built.named_buffers())
    for name, tensor in tensors.items():
        if name not in spec.weights:
            raise TypeError(f"{name} is tied to another weight. Give it only one name")
        if not (tensor.is_floating_point() and tensor.dim()):
            raise TypeError(f"{name} must be floating-point and have an axis, as torch.ones(1) does")
    for path, owner in built.named_modules():
        if loose := [name for name, value in vars(owner).items() if isinstance(value, Tensor)]:
            raise TypeError(
                f"{path}.{loose[0]} would not be saved. Make it an nn.Parameter or an nn.Buffer".lstrip(".")
            )
    with torch.device("meta"):
        module = PluginModule(spec, Layers(), Place("trial"))
    # Moved a little, since a weight that starts at zero would hide what lies behind it.
    moved = {
        name: tensor + (0.05 * torch.randn(tensor.shape, generator=noise) if tensor.requires_grad else 0)
        for name, tensor in tensors.items()
    }
    module.part.load_state_dict(moved, assign=True)
    return module
