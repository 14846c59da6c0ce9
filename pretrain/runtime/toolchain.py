"""The C++ compiler and the build caches that the host's optimizers and torch.compile need."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import socket
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from packaging.version import Version

from pretrain.common.deepspeed_env import lost_variables_advice
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.runtime.resources import has_gpu_driver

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
    """torch.compile and our own kernel call the first, and DeepSpeed's build the last."""
    return [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++"]


def require_compiler(config: RunConfig) -> None:
    """Asks only for what this run will build on this machine."""
    _add_own_tools_to_path()
    lacks = {}
    if config.train.compile:
        lacks["train.compile=false"] = _lack_for_triton() if has_gpu_driver() else _lack_for_torch(compilers()[0])
    if updates_on_host(config):
        lack = _lack_for_host_adam() if needs_host_adam(config) else _lack_of(compilers()[0])
        lacks["parallel.offload_tables=false"] = lack
    if first := next(filter(None, lacks.values()), None):
        workarounds = " ".join(f"--set {setting}" for setting, lack in lacks.items() if lack)
        raise _refusal(first, f"To train without it, add: {workarounds}")


def require_host_adam(workaround: str = "") -> None:
    """For a benchmark that steps CPUAdam whatever its config says."""
    _add_own_tools_to_path()
    if lack := _lack_for_host_adam():
        raise _refusal(lack, workaround)


def _refusal(lack: str, workaround: str) -> UserError:
    return UserError(f"This run needs {lack} {workaround}".rstrip() + lost_variables_advice("PATH", "CXX", "CC"))


def _add_own_tools_to_path() -> None:
    """ninja lies beside the interpreter, which is not on PATH unless the environment was activated."""
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*folders, sysconfig.get_path("scripts")]))


def _lack_of(compiler: str, language: str = "C++", variable: str = "CXX") -> str | None:
    if shutil.which(compiler):
        return None
    return (
        f"a {language} compiler, but {socket.gethostname()} has no {compiler}. Install one, load its module, or name "
        f"it in {variable}."
    )


def _lack_of_python_headers() -> str | None:
    header = Path(sysconfig.get_path("include"), "Python.h")
    return None if header.exists() else f"Python's headers, but {socket.gethostname()} has no {header}. Install them."


def _lack_for_triton() -> str | None:
    """On a GPU, torch.compile writes no C++, and Triton builds its launchers in C. Read, and not run on a GPU."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    return _lack_of(compiler, "C", "CC") or _lack_of_python_headers()


def _lack_for_host_adam() -> str | None:
    operators = importlib.metadata.distribution("deepspeed").locate_file("deepspeed/ops/adam")
    if any(Path(str(operators)).glob("cpu_adam_op.*so")):  # it was built when DeepSpeed was installed
        return None
    if not shutil.which("ninja"):
        return f"ninja, which {socket.gethostname()} does not have. Install it with pip."
    return _lack_for_torch(compilers()[-1])


def _lack_for_torch(compiler: str) -> str | None:
    """For code that includes torch's headers."""
    if lack := _lack_of(compiler) or _lack_of_python_headers():
        return lack
    version = importlib.metadata.version("torch")
    standard, oldest = ("c++20", 10) if Version(version).release >= (2, 12) else ("c++17", 9)
    # g++ 8 accepts -std=c++17, and torch's headers then refuse it.
    source = f"#if !defined(__clang__) && __GNUC__ < {oldest}\n#error too old\n#endif\n"
    command = [compiler, f"-std={standard}", "-fsyntax-only", "-x", "c++", "-"]
    trial = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return None
    complaint = trial.stderr.strip().partition("\n")[0]
    return (
        f"g++ {oldest} or newer, for torch {version} and its -std={standard}, but {compiler} on {socket.gethostname()} "
        f"says: {complaint}\nLoad a newer one with `module load gcc`, or on Rocky 8 with "
        "`source /opt/rh/gcc-toolset-13/enable`, or set CXX to its path."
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
                    f"it, add --set parallel.offload_tables=false\n{done.stderr.strip()}"
                    + lost_variables_advice("PATH", "CXX")
                )
            built.replace(library)
    return ctypes.CDLL(str(library))
