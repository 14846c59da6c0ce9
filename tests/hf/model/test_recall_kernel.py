"""Triton lies apart from the other packages, since torch and DeepSpeed would take it for a sign of a GPU."""

import importlib.util
import json
import os
import sys

import pytest

from tests.support.commands import ROOT, run

TRITON = ROOT / ".venv-triton"
HAS_TRITON = TRITON.is_dir() or importlib.util.find_spec("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_TRITON, reason="`make test-slow` installs Triton")]


def checked(tmp_path, *arguments, **variables):
    path = os.pathsep.join([str(ROOT), str(TRITON), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.support.triton_checks", *arguments]
    outcome = run(command, env={"PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path), **variables}).ok()
    return json.loads(outcome.out), outcome.err


def test_in_the_interpreter_it_agrees_and_is_used_only_then(exports, tmp_path):
    found, log = checked(tmp_path, exports("model.qk_norm=true", "model.memory_mix=lerp"), TRITON_INTERPRET="1")
    assert max(found["errors"]) < 1
    assert max(found[key] for key in ("dynamic", "static", "after a failed trial")) < 1e-5
    assert (found["calls"], found["later calls"]) == (2 * 2 * 2, 0), "two caches, two decode steps and two layers"
    assert log.count("decodes without its Triton kernel") == 1


def test_it_compiles_for_hopper_with_no_spills(tmp_path):
    found, _ = checked(tmp_path)
    assert [(usage["STACK"], usage["LOCAL"]) for usage in found.values()] == [(0, 0)] * 6, found
