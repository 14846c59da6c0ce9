import json
import re
import sys

import pytest

from tests.support.commands import run
from tests.support.models import random_export


def blocks(folder, language):
    return re.findall(rf"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)


def test_it_gives_the_recipe_and_the_data_but_no_path(cli, trained, prepared, tmp_path):
    cli("export", trained, "--out", tmp_path / "first", "--unfolded").ok()
    cli("export", tmp_path / "first", "--out", tmp_path / "second").ok()
    recipe, data = map(json.loads, blocks(tmp_path / "second", "json"))
    manifest = json.loads((prepared / "manifest.json").read_text())
    assert (recipe["optimizer.lr"], recipe["seed"]) == (1e-2, 3)
    assert (data["first_files"], data["tokens"]) == (["text.txt"], manifest["train"]["tokens"])
    for name in ("README.md", "config.json"):
        assert str(prepared.parents[1]) not in (tmp_path / "second" / name).read_text()


@pytest.mark.parametrize("attention", ["memory", "standard"])
def test_its_snippet_runs(tmp_path, prepared, attention):
    folder = random_export(tmp_path, prepared, f"model.attention={attention}")[0]
    (snippet,) = blocks(folder, "python")
    outcome = run([sys.executable, "-c", snippet], cwd=folder, env={"HF_MODULES_CACHE": str(tmp_path / "code")})
    assert outcome.ok().out.startswith("<s> Once")
