import json
import shutil
import sys
import sysconfig

import pytest

from tests.support.commands import ROOT, fingerprint_of, run

BRIEF = [
    "--set",
    "train.steps=20",
    "--set",
    "validation.every_steps=5",
    "--set",
    "validation.tokens=1024",
    "--set",
    "train.compile=false",
]


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_reuses_its_stages(tmp_path):
    source = tmp_path / "source"
    for folder in ("pretrain", "configs", "launch"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]).ok()
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"]).ok()
    python = tmp_path / "env" / "bin" / "python"
    run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")]
    ).ok()
    # The dependencies come from this environment, without the .pth file that points at the checkout.
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "others.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    assert str(tmp_path) in run([python, "-c", "import pretrain; print(pretrain.__file__)"], cwd=tmp_path).ok().out

    command, options = [python.with_name("pretrain"), "demo", *BRIEF], {"cwd": tmp_path, "env": {"HF_HUB_OFFLINE": "1"}}
    options["env"]["PATH"] = f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"
    first = run(command, **options).ok()
    result = json.loads((tmp_path / "runs/demo/efficiency/efficiency.json").read_text())
    assert f"{result['ratio']:.2f}×" in first.out
    runs = {path.name for path in (tmp_path / "runs/demo").glob("*-seed42") if not path.is_symlink()}
    assert runs == {"ma-seed42", "ma-half-seed42", "standard-seed42", "standard-half-seed42"}
    assert first.out.count("The state of the Union is") == 2
    before = fingerprint_of(tmp_path / "runs/demo/ma-seed42")
    assert run(command, **options).ok().out == first.out
    assert fingerprint_of(tmp_path / "runs/demo/ma-seed42") == before
    assert (
        "srun" in run([command[0], "submit", "--config", "ma_2048_20B", "--nodes", 1, "--dry-run"], **options).ok().out
    )
