"""What a run compiles, and which compilers it accepts."""

import importlib.metadata
import shutil
import sys

import pytest

from pretrain.common.errors import UserError
from pretrain.runtime import toolchain
from tests.support.commands import BIN, Job
from tests.support.small import small_config

TOUCHED, DENSE, COMPILED = "parallel.table_update=touched", "parallel.table_update=dense", "train.compile=true"
NO_COMPILE, NO_OFFLOAD = "--set train.compile=false", "--set parallel.offload_tables=false"


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def old_compiler(folder, major=8):
    """g++ 8 and 9 know C++20 only as c++2a."""
    refusal = "echo \"g++: error: unrecognized command line option '-std=c++20'\" >&2; exit 1"
    real = f'exec {shutil.which("g++")} -U__GNUC__ -D__GNUC__={major} "$@"'
    # The system's own headers need the real version.
    building = f'*" -shared "*) exec {shutil.which("g++")} "$@";;'
    return write_script(folder / "old-g++", f'case " $* " in *" -std=c++20 "*) {refusal};; {building} esac\n{real}')


def advice_for(*overrides):
    """The settings that the refusal offers, or None if the run is accepted."""
    try:
        toolchain.require_compiler(small_config(*overrides))
    except UserError as error:
        return str(error).rpartition("add: ")[2]
    return None


@pytest.fixture
def torch_version(monkeypatch):
    return lambda version: monkeypatch.setattr(importlib.metadata, "version", {"torch": version}.get)


@pytest.mark.parametrize(
    ("has_gpu", "overrides", "advice"),
    [
        (True, [TOUCHED, COMPILED], None),
        (True, [DENSE, COMPILED], NO_OFFLOAD),
        (True, ["parallel.table_exchange=whole"], NO_OFFLOAD),
        (True, [DENSE, COMPILED, "parallel.offload_tables=false"], None),
        (False, [TOUCHED], None),
        (False, [TOUCHED, COMPILED], NO_COMPILE),
        (False, [DENSE, COMPILED], f"{NO_COMPILE} {NO_OFFLOAD}"),
        (False, ["model.attention=standard"], None),
    ],
)
def test_an_old_compiler_is_refused_only_where_torch_would_call_it(
    monkeypatch, tmp_path, torch_version, has_gpu, overrides, advice
):
    torch_version("2.13.0")
    monkeypatch.setenv("CXX", old_compiler(tmp_path))
    monkeypatch.setattr(toolchain, "has_gpu_driver", lambda: has_gpu)
    assert advice_for(*overrides) == advice


@pytest.mark.parametrize(
    ("version", "major", "advice"), [("2.11.0+cu126", 9, None), ("2.11.0", 8, NO_OFFLOAD), ("2.12.0a0", 9, NO_OFFLOAD)]
)
def test_how_old_is_too_old_depends_on_torch(monkeypatch, tmp_path, torch_version, version, major, advice):
    torch_version(version)
    monkeypatch.setenv("CXX", old_compiler(tmp_path, major))
    assert advice_for(DENSE) == advice


def test_the_trial_asks_for_the_standard_that_the_installed_torch_passes(monkeypatch, tmp_path):
    from torch._inductor.cpp_builder import CppOptions

    monkeypatch.setenv("CXX", write_script(tmp_path / "cxx", f'echo "$@" > {tmp_path / "call"}'))
    toolchain.require_compiler(small_config(DENSE))
    (standard,) = [flag for flag in CppOptions().get_cflags() if flag.startswith("std=")]
    assert f"-{standard}" in (tmp_path / "call").read_text().split()


def test_an_old_compiler_is_refused_once_and_early_but_builds_our_kernel(job, tmp_path):
    environment = {"CXX": old_compiler(tmp_path), "PRETRAIN_CACHE": str(tmp_path / "cache")}
    job.run(DENSE, ranks=2, env=environment).refused("or newer", "old-g++", "gcc-toolset", "module load", "set CXX")
    assert not job.path.exists()
    job.run(TOUCHED, "train.steps=2", env=environment).ok()
    assert len(list(tmp_path.glob("cache/*/extensions/touched_adamw-*.so"))) == 1


def test_a_checkpoint_that_keeps_the_dense_update_needs_its_compiler(job, tmp_path):
    job.run(DENSE, "train.stop_at_step=1").ok()
    job.run(env={"CXX": old_compiler(tmp_path)}).refused("or newer")


def test_the_stock_baseline_needs_its_compiler_whatever_the_update(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", old_compiler(tmp_path))
    arguments = Job(tmp_path, "unused", TOUCHED, "train.global_batch_size=8").arguments()
    cli("bench", "train", *arguments, "--ranks", 1, "--out", tmp_path).refused("or newer", "leave stock_ma out")


def test_a_prebuilt_cpu_adam_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert advice_for(DENSE) == NO_OFFLOAD
    for file in ("deepspeed-0.20.3.dist-info/METADATA", "deepspeed/ops/adam/cpu_adam_op.cpython-312-x86_64.so"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("Name: deepspeed\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert advice_for(DENSE) is None


def test_compiling_for_a_gpu_needs_a_c_compiler(monkeypatch):
    monkeypatch.setattr(toolchain, "has_gpu_driver", lambda: True)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert advice_for(TOUCHED, COMPILED) == NO_COMPILE


def test_ninja_is_found_beside_the_interpreter(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", shutil.which("g++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert advice_for(DENSE) is None
    assert (BIN / "ninja").samefile(shutil.which("ninja"))


@pytest.mark.slow
def test_the_touched_update_compiles_its_own_kernel_and_nothing_else(tmp_path, corpus):
    """In a fresh interpreter, since the forked ones have loaded CPUAdam."""
    calls = tmp_path / "calls"
    recorder = write_script(tmp_path / "cxx", f'echo "$@" >> {calls}\nexec {shutil.which("g++")} "$@"')
    environment = {"CXX": recorder, "CC": recorder, "PRETRAIN_CACHE": str(tmp_path / "cache")}
    job = Job(tmp_path, corpus, TOUCHED)
    job.run(forked=False, env=environment).ok()
    assert ["touched_adamw.cpp" in call for call in calls.read_text().splitlines()] == [True]
    assert max(job.checkpoints()) == 6
