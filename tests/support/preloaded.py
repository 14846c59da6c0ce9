"""What the fork server imports once, so that the processes forked from it start in milliseconds."""

import functools
import gc
import os
from contextlib import suppress

from pretrain.common.errors import UserError
from pretrain.runtime import toolchain
from tests.support.small import small_config

# A rank sets these before it imports DeepSpeed.
os.environ["DS_ACCELERATOR"] = "cpu"
toolchain.use_node_local_caches()

import cpuinfo  # noqa: E402
import torch._inductor.compile_fx  # noqa: E402, F401
import wandb  # noqa: E402, F401

import pretrain.cli.main  # noqa: E402
import pretrain.train.distributed  # noqa: E402
import pretrain.train.loop  # noqa: E402
import pretrain.train.rank  # noqa: E402, F401

# DeepSpeed asks for this whenever it creates an optimizer, and it takes a second.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()
# Without a compiler, each test that needs one reports that for itself.
with suppress(UserError):
    toolchain.require_compiler(small_config())
    toolchain.build_host_adam()
# A collection in a child would otherwise visit, and so copy, every page of these modules.
gc.freeze()
