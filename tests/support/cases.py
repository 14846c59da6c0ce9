"""Runs many training cases in one launch of N ranks, since starting the ranks costs more than the cases do."""

import dataclasses
import functools
import json
import os
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from pretrain.bench.traffic import Traffic
from tests.support.commands import Running

# Small tables take shortcuts. Without these, a case goes as it would at full size.
SMALL_TABLE_THRESHOLDS = (
    "pretrain.config.layout.SMALLEST_TABLE_GROUP",
    "pretrain.tables.row_exchange.PADDED_REQUESTS",
    "pretrain.tables.row_norms.VALUES_AT_ONCE",
)


def run_cases(ranks, cases, folder, timeout=1500):
    """`cases` maps a name to {"set": overrides, "mistake": name, "watch": bool}. Returns rank 0's results by name.

    A case with "pretend_gpu" goes to the checker of stream order.
    """
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.support.cases", folder]
    environments = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    deadline = time.monotonic() + timeout
    with Running([(command, environment) for environment in environments], folder / "log", forked=True) as running:
        while (codes := [process.poll() for process in running.processes]) != [0] * ranks:
            assert not any(codes) and time.monotonic() < deadline, f"{codes}\n{(folder / 'log').read_text()}"
            time.sleep(0.1)
    return torch.load(folder / "results.pt")


class Watcher(Traffic):
    """Also notes what is allocated, and which collectives run inside a backward pass."""

    def __init__(self, timer):
        super().__init__(lambda: timer.current)
        self.shapes, self.in_backward = Counter(), Counter()
        self.outside_layers = self.products = self.fp8_products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func._opname in ("mm", "addmm", "addmm_", "bmm"):
            self.products += 1
            self.fp8_products += all(type(x).__name__ == "Float8TrainingTensor" for x in args)
        if func.namespace == "c10d":
            self.in_backward[func._opname] += torch._C._current_graph_task_id() != -1
            self.outside_layers += not called_by_a_tensor_parallel_layer()
        elif not any(value.alias_info for value in func._schema.returns):
            for x in tree_leaves(result):
                if isinstance(x, torch.Tensor):
                    self.shapes[(self._label(), str(x.dtype), tuple(x.shape))] += 1
        return result


def called_by_a_tensor_parallel_layer():
    """The output projection, which is part of the loss, is one of them."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    caller = next(name for name in modules if name.startswith(("megatron.", "pretrain.train.", "pretrain.parallel.")))
    return caller.startswith(("megatron.", "pretrain.parallel.sequence", "pretrain.parallel.loss"))


def without_syncs(function):
    """Makes any wait for the GPU inside `function` an error."""

    def guarded(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return guarded


@functools.cache
def _groups(layout, kv_heads):
    """Every group has threads of its own, which would pile up over the cases."""
    from pretrain.parallel.groups import ProcessGroups

    return ProcessGroups(layout, kv_heads)


def groups_for(layout, config):
    kv_heads = min(config.model.architecture.num_kv_heads, layout.tensor)
    return _groups(dataclasses.replace(layout, micro_batch_size=1, accumulation=1), kv_heads)


def run_case(case, device, folder):
    import torch.distributed as dist

    from pretrain.checkpoint.reader import StateReader
    from pretrain.checkpoint.store import TrainState
    from pretrain.checkpoint.tensors import write_slices
    from pretrain.config.layout import layout_for
    from pretrain.config.plugins import use_plugins_of
    from pretrain.data.run_data import RunData
    from pretrain.runs.schedule import Schedule
    from pretrain.train import state
    from pretrain.train.likelihoods import Examiner
    from pretrain.train.scorer import Question
    from pretrain.train.start.init_from import initial_model
    from pretrain.train.trainer import Trainer
    from pretrain.train.validation import validate
    from tests.support.small import small_config

    config = small_config(*case["set"])
    use_plugins_of(config)
    layout = layout_for(config, dist.get_world_size(), case.get("ranks_per_node"))
    run_data, size = RunData(config), config.train.global_batch_size
    groups = groups_for(layout, config)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    trainer = Trainer(config, groups, device)
    if case.get("forbid_syncs"):
        trainer._accumulate = without_syncs(trainer._accumulate)
    first = case.get("resume_after", 0)
    if first:
        state.load_checkpoint(trainer.model, Path(case["resume_from"]), first)
    elif folder_of_weights := initial_model(config):
        state.import_weights(trainer.model, folder_of_weights, config.seed)
    else:
        state.initialize_weights(trainer.model, config.seed)
    watcher, schedule, steps = Watcher(trainer.timer), Schedule(config, TrainState()), []
    for step in range(first + 1, schedule.stop_step + 1):
        batch = trainer.index(run_data.train.batch((step - 1) * size, size, layout, groups.data.rank()), groups.host)
        with watcher if case.get("watch") and step == schedule.stop_step else nullcontext():
            steps.append(trainer.step(batch, schedule.lr(step)))
        # Validating on the way must not disturb the steps after it.
        if step % 3 == 0 or step == schedule.stop_step:
            validation = validate(trainer, run_data, layout, lambda: None)
    result = {"losses": [s.loss for s in steps], "norms": [s.grad_norm for s in steps], **validation}
    if questions := case.get("questions"):
        examiner = Examiner(trainer, layout, config.data.seq_len, lambda: None)
        result["likelihoods"] = examiner._likelihoods([Question(*question) for question in questions])
    result["loads"] = [s.loads and s.loads._asdict() for s in steps]
    result["table_norms"] = [s.table_grad_norm for s in steps]
    result |= {name: dict(getattr(watcher, name)) for name in ("calls", "shapes", "in_backward")}
    # A rank that owns no part of some replicated weights takes no part in summing their gradients.
    most = torch.tensor(watcher.outside_layers)
    dist.all_reduce(most, dist.ReduceOp.MAX, group=groups.host)
    result |= {"outside_layers": most.item(), "products": watcher.products, "fp8_products": watcher.fp8_products}
    sent = torch.tensor([watcher.sent["rows"]])
    everyone = [torch.zeros_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, sent, group=groups.host)
    result |= {"table_bytes": torch.cat(everyone).tolist(), "distinct_ids": len(batch.embedding_rows.row_ids)}
    result["tokens_looked_up"] = batch.embedding_rows.inverse.size
    result["state_on_host"] = [all(p.values.is_cpu for p in e.slices("exp_avg")) for e in trainer.model.optimizers]
    result["has_torchs_linear"] = torch.nn.functional.linear is torch._C._nn.linear
    counters = torch._dynamo.utils.counters
    result |= {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
    trainer.model.wait()
    result["folder"] = str(folder)
    if case.get("save", True):
        write_slices(state.host_state(trainer.model), folder, groups.saving)
        reader = StateReader(folder)
        result["state"] = {key: reader.whole(key) for key in reader.state_keys()}
    return result


def main(folder):
    import cpuinfo
    import pytest
    import torch.distributed as dist

    from pretrain.parallel.device import Device
    from pretrain.runtime import toolchain
    from tests.support.small import small_config

    toolchain.require_compiler(small_config())
    toolchain.use_node_local_caches()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    shares_a_gpu = 0 < torch.cuda.device_count() < ranks
    os.environ["LOCAL_RANK"] = str(0 if shares_a_gpu else rank)  # for DeepSpeed
    device = Device(int(os.environ["LOCAL_RANK"]))
    if shares_a_gpu:
        device.backend = "gloo"

    from pretrain.train.distributed import join
    from tests.support import delays, mistakes
    from tests.support.streams.training import check_case

    toolchain.build_host_adam()
    # DeepSpeed asks for this for every optimizer, and it takes a second.
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    join(dist.FileStore(str(folder / "store"), ranks), rank, ranks, device)
    results = {}
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        print(f"Case {name}", flush=True)
        with pytest.MonkeyPatch.context() as patch:
            for threshold in () if case.get("small_tables") else SMALL_TABLE_THRESHOLDS:
                patch.setattr(threshold, 1)
            if "mistake" in case:
                getattr(mistakes, case["mistake"])(patch)
            if "delay" in case:
                getattr(delays, case["delay"])(patch)
            if "sub_group" in case:
                patch.setattr("pretrain.tables.zero3.engine.SUB_GROUP", case["sub_group"])
            if "block" in case:
                patch.setattr("pretrain.checkpoint.blocks.BLOCK", case["block"])
            results[name] = check_case(case) if case.get("pretend_gpu") else run_case(case, device, folder / name)
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
