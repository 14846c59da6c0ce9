"""How far the recall cache's logits drift from the KV cache's over a long decode, beside the rounding error of both.

python tools/benchmarks/recall_drift.py EXPORT DATA
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from pretrain.data.corpus import open_corpus
from pretrain.hf.load import load_model


@torch.inference_mode()
def decoded(name: str, ids: torch.Tensor, dtype: str, recall: bool) -> torch.Tensor:
    model, cache, logits = load_model(name, dtype=dtype, recall=recall).model, None, []
    for token in ids.to(model.device).split(1, dim=1):
        output = model(token, cache=cache)
        cache = output.cache
        logits.append(output.logits[0, 0].float().cpu())
    return torch.stack(logits)


@torch.inference_mode()
def exact(name: str, ids: torch.Tensor) -> torch.Tensor:
    """In fp64, but with RoPE's angles as fp32 rounds them, since both caches share that error."""
    model = load_model(name, dtype="fp32").model.double()
    rotation = model.model._rotation
    model.model._rotation = lambda positions, embedded: rotation(positions, embedded.float())
    return model(ids.to(model.device)).logits[0].cpu()


@torch.inference_mode()
def prefilled(name: str, ids: torch.Tensor) -> torch.Tensor:
    model = load_model(name, dtype="fp32").model
    return model(ids.to(model.device)).logits[0].cpu()


def difference(found: torch.Tensor, wanted: torch.Tensor) -> dict[str, object]:
    return {
        "largest": (found - wanted).abs().max().item(),
        "mean_by_quarter": [part.mean().item() for part in (found - wanted).abs().chunk(4)],
        "same_top_token": (found.argmax(1) == wanted.argmax(1)).float().mean().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("data", type=Path, help="a prepared folder, whose held-out text is fed in")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    spans = open_corpus(options.data).validation.cut(0, options.tokens)
    ids = torch.from_numpy(np.concatenate([shard.tokens[start:stop] for shard, start, stop in spans]).astype(int))[None]
    kv, recall, narrow_kv, narrow_recall = (
        decoded(options.export, ids, dtype, recall) for dtype in ("fp32", "bf16") for recall in (False, True)
    )
    wide = exact(options.export, ids)
    result = {
        "largest_logit": kv.abs().max().item(),
        "fp32 recall against fp32 KV": difference(recall, kv),
        "fp32 prefill against fp32 KV": difference(prefilled(options.export, ids), kv),
        "fp32 recall against fp64": difference(recall, wide),
        "fp32 KV against fp64": difference(kv, wide),
        "bf16 recall against bf16 KV": difference(narrow_recall, narrow_kv),
        "bf16 recall against fp32 KV": difference(narrow_recall, kv),
        "bf16 KV against fp32 KV": difference(narrow_kv, kv),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
