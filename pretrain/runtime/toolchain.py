"""The C++ compiler and the build caches that the host's optimizers and torch.compile need."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from pretrain.config.schema import RunConfig
from pretrain.errors import UserError

log = logging.getLogger(__name__)

# Without contraction into FMAs, every CPU rounds alike. Without errno, square roots are vectorised.
CXX_FLAGS = [
    "-std=c++17",
    "-O3",
    "-march=native",
    "-fopenmp",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-shared",
    "-fPIC",
]


def updates_on_host(config: RunConfig) -> bool:
    return config.model.architecture.has_tables and config.parallel.offload_tables


def needs_host_adam(config: RunConfig) -> bool:
    """DeepSpeed's CPUAdam, which only the dense update steps."""
    return updates_on_host(config) and not config.updates_touched_rows


def compilers() -> list[str]:
    """torch.compile calls the first, and DeepSpeed's build the second."""
    return [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++"]


def require_compiler(config: RunConfig) -> None:
    # ninja lies beside the interpreter, which is not on PATH unless the environment was activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    workarounds = ["--set train.compile=false"] * config.train.compile
    workarounds += ["--set parallel.offload_tables=false"] * updates_on_host(config)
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
    """The builds are specific to this CPU, and a home directory may be shared with nodes that have another model."""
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
        # Two versions of ninja rebuild each other's work, so ours is used whether the environment is activated or not.
        path = os.environ["PATH"]
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), path])
        try:
            CPUAdamBuilder().load(verbose=False)
        finally:
            os.environ["PATH"] = path


def build_library(source: Path) -> ctypes.CDLL:
    """Compiles a C++ file if it is not cached. That takes a second, so ranks do not wait for each other."""
    digest = hashlib.sha256(source.read_bytes() + repr(CXX_FLAGS).encode()).hexdigest()[:16]
    library = Path(os.environ["TORCH_EXTENSIONS_DIR"], f"{source.stem}-{digest}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            done = subprocess.run([compilers()[0], *CXX_FLAGS, source, "-o", built], capture_output=True, text=True)
            if done.returncode:
                raise UserError(
                    f"{compilers()[0]} could not compile {source.name}, which needs C++17 and OpenMP. To train without "
                    f"it, add --set parallel.table_update=dense\n{done.stderr.strip()}"
                )
            built.replace(library)
    return ctypes.CDLL(str(library))
