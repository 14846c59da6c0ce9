"""The commands of docs/tutorial.md, with a tenth of their steps."""

import json
import re
import shlex
import shutil

import pytest

from tests.support.commands import BIN, PRETRAIN, ROOT, run_forked
from tests.support.serving import post, server


def shortened(text):
    return re.sub(r"(steps[=:] ?|milestones=\[)(\d+)0\b", r"\1\2", text).replace("00000090", "00000009")


@pytest.mark.slow
def test_from_tuning_to_serving(tmp_path):
    page = shortened((ROOT / "docs/tutorial.md").read_text()).replace("\\\n", " ")
    (tmp_path / "tune.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    *commands, serve = map(shlex.split, "".join(re.findall(r"```bash\n(.*?)```", page, re.S)).splitlines())
    for program, *words in commands:
        if program == "cp":
            shutil.copyfile(ROOT / words[0], tmp_path / words[1])
        else:
            assert program == "pretrain"
            run_forked([*PRETRAIN, *words], cwd=tmp_path).ok()

    runs = json.loads(run_forked([*PRETRAIN, "status", "--json"], cwd=tmp_path).out)
    assert [run["state"] for run in runs] == ["finished"] * 7
    assert json.loads((tmp_path / "results/long/loss.json").read_text())["positions"][-1]["stop"] == 512
    assert "share of the value" in (tmp_path / "results/long/inspect.html").read_text()
    with server([BIN / serve[0], *serve[1 : serve.index("--host")]], tmp_path) as port:
        assert post(port, "/v1/completions", model=serve[2], prompt="The", max_tokens=4)["choices"][0]["text"]
