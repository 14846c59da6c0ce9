"""Tries a plugin's mixer or feed-forward on a small batch, for whatever would make its result depend on the layout."""

import torch
from torch import Tensor

from pretrain.model.context import Context, training_contexts
from pretrain.model.layers import Layers
from pretrain.model.part import Place
from pretrain.model.plugin_part import PluginModule
from pretrain.model.rope import Rotation
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.part import Cache
from pretrain.model.spec.plugin_parts import PluginPart

TOKENS = 12


def try_layer(spec: PluginPart, block: BlockSpec, masks_documents: bool) -> None:
    """Raises an error that names the rule which it breaks."""
    module, noise = _as_training_builds_it(spec), torch.Generator().manual_seed(0)
    x, other = torch.randn(2, 2, TOKENS, spec.shape.hidden_size, generator=noise)
    whole = training_contexts([block], x)[0]

    def outputs(inputs: Tensor, context: Context) -> Tensor:
        output, loss = module(inputs.clone(), {}, context)
        if output.shape != inputs.shape or loss.shape != inputs.shape[:2]:
            raise TypeError("it must return a tensor like its input, and any auxiliary loss as [batch, tokens]")
        return torch.cat([output, loss[..., None]], dim=-1)

    def affected(context: Context) -> Tensor:
        """[tokens, batch, tokens]: for each token of the first sequence, which outputs depend on it."""
        unchanged, found = outputs(x, context), []
        for token in range(TOKENS):
            changed = x.clone()
            changed[0, token] = other[0, token]
            found.append(~torch.isclose(outputs(changed, context), unchanged, rtol=1e-4, atol=1e-5).all(-1))
        return torch.stack(found)

    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if not torch.equal(first := outputs(x, whole), outputs(x, whole)) or not first.isfinite().all():
        raise ValueError("it must give the same finite result for the same input")
    if any(not torch.equal(before[name], tensor) for name, tensor in module.state_dict().items()):
        raise ValueError("it must not change its weights or buffers")
    reached = affected(whole)
    if reached[:, 1].any() or reached[:, 0].tril(-1).any():
        raise ValueError("a token must see neither later tokens nor other sequences")
    if spec == block.feed_forward and reached[:, 0].triu(1).any():
        raise ValueError("a feed-forward must treat each token separately")
    boundaries, depth = torch.arange(2 * TOKENS + 1, dtype=torch.int32), torch.zeros(2, TOKENS, dtype=torch.long)
    [one_token_documents] = training_contexts([block], x, boundaries=boundaries, depth=depth)
    if masks_documents and affected(one_token_documents)[:, 0].triu(1).any():
        raise ValueError("under data.mask_documents, it must start again where context.depth is 0")
    if spec.why_not_cache(Cache.KV) is None:
        _require_steps_agree(module, x)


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
    """Without storage at first, so that a tensor which is neither a parameter nor a buffer fails here."""
    built, noise = spec.instance(), torch.Generator().manual_seed(1)
    tensors = dict(built.named_parameters(remove_duplicate=False)) | dict(built.named_buffers())
    if tensors.keys() != spec.weights.keys() or not all(
        tensor.is_floating_point() and tensor.dim() for tensor in tensors.values()
    ):
        raise TypeError("its parameters and buffers must be floating-point, have an axis, and each have one name")
    with torch.device("meta"):
        module = PluginModule(spec, Layers(), Place("trial"))
    # Moved a little, since a weight that starts at zero would hide what lies behind it.
    moved = {
        name: tensor + (0.05 * torch.randn(tensor.shape, generator=noise) if tensor.requires_grad else 0)
        for name, tensor in tensors.items()
    }
    module.part.load_state_dict(moved, assign=True)
    return module
