"""What a run compiles, and which compilers it accepts."""

import shutil

import pytest

from tests.support.commands import Job


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_the_touched_update_compiles_its_own_kernel_and_nothing_else(tmp_path, corpus):
    """In a fresh interpreter, since the forked ones have loaded CPUAdam."""
    calls = tmp_path / "calls"
    recorder = write_script(tmp_path / "cxx", f'echo "$@" >> {calls}\nexec {shutil.which("g++")} "$@"')
    environment = {"CXX": recorder, "CC": recorder, "PRETRAIN_CACHE": str(tmp_path / "cache")}
    job = Job(tmp_path, corpus, "parallel.table_update=touched")
    job.run(forked=False, env=environment).ok()
    assert ["touched_adamw.cpp" in call for call in calls.read_text().splitlines()] == [True]
    assert max(job.checkpoints()) == 6
