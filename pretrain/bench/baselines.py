"""What a user would train without this project: transformers' model under stock DeepSpeed."""

from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from pretrain.bench.llama import llama_config, qwen3_moe_config
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch
from pretrain.model.norm import RMSNorm
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.part import norm
from pretrain.parallel.device import Device


class MemoryValues(nn.Module):
    """Stands in for a Llama's `v_proj`, and gives K + Norm(E[token])."""

    def __init__(self, arch: Architecture, seen: dict[str, Tensor]) -> None:
        super().__init__()
        self.table, self.norm = (
            nn.Embedding(arch.vocab_size, arch.num_kv_heads * arch.head_dim),
            RMSNorm(norm(arch.head_dim, arch.memory_norm_eps)),
        )
        nn.init.normal_(self.table.weight, std=0.02)
        self._seen, self._head_dim = seen, arch.head_dim

    def forward(self, _: Tensor) -> Tensor:
        rows = self.table(self._seen["ids"]).unflatten(-1, (-1, self._head_dim))
        return self._seen.pop("keys") + self.norm(rows).flatten(-2)


def add_memory(model: Any, arch: Architecture) -> None:
    seen: dict[str, Tensor] = {}
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.update(ids=inputs[0]))
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda _, __, keys: seen.update(keys=keys))
        layer.self_attn.v_proj = MemoryValues(arch, seen)


class StockLlama:
    """Plain: ZeRO-1 and fused AdamW. With `memory`: ZeRO-3 and optimizer offload."""

    def __init__(self, config: RunConfig, layout: Layout, device: Device, *, memory: bool, compiled: bool) -> None:
        self._device, arch, settings = device, config.model.architecture, config.optimizer
        with device.torch:
            config_of = qwen3_moe_config if arch.num_experts else llama_config
            model = AutoModelForCausalLM.from_config(config_of(arch, config.data.seq_len))
            if memory:
                add_memory(model, arch)
        options: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps}
        options["weight_decay"] = settings.weight_decay
        adam = (
            DeepSpeedCPUAdam(model.parameters(), **options)
            if memory
            else torch.optim.AdamW(model.parameters(), fused=True, **options)
        )
        offload = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": device.is_cuda}}
        engine_config = {
            "train_micro_batch_size_per_gpu": layout.micro_batch_size,
            "gradient_accumulation_steps": layout.accumulation,
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": config.train.dtype == "bf16"},
            "timers": {"throughput": {"enabled": False}},
            "zero_optimization": offload if memory else {"stage": 1},
        }
        self._engine = deepspeed.initialize(
            model=model, optimizer=adam, config=engine_config, dist_init_required=False
        )[0]
        if compiled:
            model.compile(dynamic=False)

    def step(self, batch: Batch) -> float:
        losses = []
        for ids, targets in zip(*map(self._device.put, (batch.input_ids, batch.targets)), strict=True):
            loss = self._engine(input_ids=ids, labels=targets, shift_labels=targets, use_cache=False).loss
            self._engine.backward(loss)
            self._engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()
