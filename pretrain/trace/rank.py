"""The process that traces. It is rank 0 of a group whose other ranks do not exist."""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from pretrain.bench.batches import on_random_corpus
from pretrain.common.files import write_json
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig
from pretrain.parallel.groups import ProcessGroups
from pretrain.tables.zero3.engine import Engine
from pretrain.trace.devices import FakeDevice, IdleDevice
from pretrain.trace.fusion import fusing_backend
from pretrain.trace.loader import load
from pretrain.trace.narrow import narrowed
from pretrain.trace.recorder import Recorder
from pretrain.trace.stand_ins import stand_ins
from pretrain.train.distributed import join
from pretrain.train.trainer import Trainer

TIMED_STEPS = 7


def follow_step(config: RunConfig, groups: ProcessGroups, generation: int | None, folder: Path) -> dict[str, Any]:
    config = on_random_corpus(config, folder, steps=1)
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
    recorder = Recorder(fake_tensors, groups)
    device = FakeDevice(generation, recorder)
    resizing = mock.patch.object(torch.UntypedStorage, "resize_", lambda *arguments: recorder.resize(*arguments))
    with fake_tensors, recorder, resizing:
        trainer = Trainer(config, groups, device)
        if config.parallel.offload_tables:
            recorder.leave_to_host(_table_states(trainer))
    start_up_bytes = recorder.figures()["peak_device_bytes"]
    indexed, loader_seconds = load(trainer, TIMED_STEPS)
    with fake_tensors, recorder, resizing:
        recorder.restart()
        trainer.step(indexed, config.optimizer.lr)
    return recorder.figures() | {"start_up_device_bytes": start_up_bytes, "loader_seconds": loader_seconds}


def _table_states(trainer: Trainer) -> Iterator[Tensor]:
    for state in (tables.state for tables in trainer.model.tables):
        yield from (state.shard(weight, kind)[0] for weight in state.weights for kind in state.kinds_of(weight))
        if isinstance(state, Engine):
            yield from state.zero.gradient_buffers()


def time_python(config: RunConfig, groups: ProcessGroups, generation: int | None, folder: Path) -> float:
    """With tensors so small that an operator costs no more than launching it would."""
    config = on_random_corpus(narrowed(config, layout_for(config, dist.get_world_size())), folder, steps=1)
    trainer = Trainer(config, groups, IdleDevice(generation))
    indexed, seconds = load(trainer, 1)[0], []
    for _ in range(1 + TIMED_STEPS):
        start = time.thread_time()
        trainer.step(indexed, config.optimizer.lr)
        seconds.append(time.thread_time() - start)
    return statistics.median(seconds[1:])


def main(folder: Path, ranks: int, ranks_per_node: int, generation: int | None) -> None:
    config = load_config(folder / "config.json")
    join(FakeStore(), 0, ranks, IdleDevice(generation))
    groups = ProcessGroups(layout_for(config, ranks, ranks_per_node), config.model.architecture.num_kv_heads)
    with stand_ins(config, groups, generation), torch.compiler.set_stance(force_backend=fusing_backend):
        figures = follow_step(config, groups, generation, folder / "full")
        torch.compiler.reset()
        figures["host_seconds"] = time_python(config, groups, generation, folder / "narrow")
    write_json(folder / "traced.json", figures)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]) or None)
