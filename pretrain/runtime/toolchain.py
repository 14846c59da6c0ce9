"""The C++ compiler and the build caches that DeepSpeed's CPUAdam and torch.compile need."""

import fcntl
import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import sysconfig
import tempfile
from pathlib import Path

from pretrain.config.schema import RunConfig
from pretrain.errors import UserError

log = logging.getLogger(__name__)


def needs_host_adam(config: RunConfig) -> bool:
    return config.model.architecture.has_tables and config.parallel.offload_tables


def compilers() -> list[str]:
    """torch.compile calls the first, and DeepSpeed's build the second."""
    return [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++"]


def require_compiler(config: RunConfig) -> None:
    # ninja lies beside the interpreter, which is not on PATH unless the environment was activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    workarounds = ["--set train.compile=false"] * config.train.compile
    workarounds += ["--set parallel.offload_tables=false"] * needs_host_adam(config)
    headers = Path(sysconfig.get_path("include"), "Python.h")
    missing = [
        f"a C++ compiler ({name} was not found, and CXX can name another)"
        for name in compilers()
        if not shutil.which(name)
    ]
    missing += [f"Python's headers ({headers} was not found)"] * (not headers.exists())
    missing += ["ninja"] * (needs_host_adam(config) and not shutil.which("ninja"))
    if workarounds and missing:
        raise UserError(
            f"This run needs {missing[0]}. Install it or load its module. To train without it, add: "
            f"{' '.join(workarounds)}"
        )


def use_node_local_caches() -> None:
    """Both builds are specific to this CPU, and a home directory may be shared with nodes that have another model."""
    root = Path(os.environ.get("PRETRAIN_CACHE") or Path(tempfile.gettempdir(), f"pretrain-{os.getuid()}"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise UserError(
            f"The build cache {root} belongs to another user. Set PRETRAIN_CACHE to a node-local directory."
        )
    features = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Feat"))]
    versions = [importlib.metadata.version(name) for name in ("torch", "deepspeed")]
    # The builds refer to torch's and Python's headers by path. Environments that share both can share the builds.
    headers = [str(importlib.metadata.distribution("torch").locate_file("")), sysconfig.get_path("include")]
    identity = [platform.machine(), *features[:1], *headers, os.environ.get("CXX"), *versions]
    folder = root / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "extensions")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def build_host_adam() -> None:
    """Builds CPUAdam if it is not cached. Processes on one node wait for each other."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    folder = Path(os.environ["TORCH_EXTENSIONS_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "building").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The kernel frees the lock above when its holder dies. torch's own is a file that a killed build leaves behind.
        (folder / "cpu_adam" / "lock").unlink(missing_ok=True)
        if not (folder / "cpu_adam" / "cpu_adam.so").exists():
            log.info("Compiling DeepSpeed's CPUAdam. This happens once per machine and takes about a minute.")
        CPUAdamBuilder().load(verbose=False)
