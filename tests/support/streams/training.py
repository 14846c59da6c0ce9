"""One rank's side of a training case on a pretend GPU."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

from pretrain.checkpoint.store import TrainState
from pretrain.config.layout import layout_for
from pretrain.data.prefetch import prefetch
from pretrain.data.run_data import RunData
from pretrain.parallel.device import Device
from pretrain.runs.schedule import Schedule
from pretrain.train import state
from pretrain.train.trainer import Trainer
from pretrain.train.validation import validate
from tests.support.cases import groups_for
from tests.support.small import small_config
from tests.support.streams.order import this_thread
from tests.support.streams.pretend import GPU, pretend_gpu
from tests.support.streams.table_kernel import watch_table_kernel
from tests.support.streams.training_mistakes import MISTAKES


def check_case(case):
    """Returns every rank's hazards, and what this rank did. `case` has "set", and may have "stream_mistake"."""
    config = small_config(*case["set"])
    layout = layout_for(config, dist.get_world_size(), ranks_per_node=2)
    groups = groups_for(layout, config)
    with pretend_gpu() as memory, pytest.MonkeyPatch.context() as patch:
        watch_table_kernel(patch, memory)
        _place_deepspeeds_shards(patch)
        if "stream_mistake" in case:
            MISTAKES[case["stream_mistake"]](patch)
        trainer = Trainer(config, groups, _cuda_device())
        state.initialize_weights(trainer.model, config.seed)
        steps = list(_train(trainer, layout))
        state.host_state(trainer.model)
        trainer.model.wait()
        hazards, seen = set(memory.hazards), sorted(memory.seen)
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, hazards, groups.host)
    losses, waits = zip(*steps, strict=True)
    return {"hazards": sorted(set().union(*of_ranks)), "seen": seen, "losses": losses, "host_waits": waits}


def _train(trainer, layout):
    """Gives each step's loss, and how often it made the host wait for the device."""
    config, groups, run_data = trainer.config, trainer.groups, RunData(trainer.config)
    size, schedule = config.train.global_batch_size, Schedule(config, TrainState())

    def load(step):
        return trainer.index(run_data.train.batch(step * size, size, layout, groups.data.rank()), groups.loading)

    for step, batch in enumerate(prefetch(load, range(schedule.stop_step), workers=1, depth=2), start=1):
        waits = this_thread().waits
        loss = trainer.step(batch, schedule.lr(step)).loss
        trainer.timer.take()
        yield loss, this_thread().waits - waits
        if step % config.validation.every_steps == 0:
            validate(trainer, run_data, layout, lambda: None)


def _cuda_device():
    """Only it is told that there is a GPU. Libraries would remember that, and look for a driver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setenv("DS_ACCELERATOR", "cpu")
        return Device(GPU.index)


def _place_deepspeeds_shards(patch):
    """DeepSpeed keeps its CPU accelerator, and so uses no streams of its own."""
    accelerator = type(deepspeed.get_accelerator())
    patch.setattr(accelerator, "device_name", lambda self, index=None: GPU.type if index is None else str(GPU))
    patch.setattr(accelerator, "current_device_name", lambda self: str(GPU))
    patch.setattr(accelerator, "on_accelerator", lambda self, tensor: tensor.is_cuda)
