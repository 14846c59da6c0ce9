import csv
import json
import re

from pretrain.analysis.results import AVERAGED
from tests.support.runs import write_run

ODD = r"=1+1 <script>alert(1) $\frac{a_b}$ & 100%"


def add_results(run):
    results = {task: {f"{metric},none": 0.5} for task, metric in AVERAGED.items()} | {
        "wikitext": {"word_perplexity,none": 30}
    }
    shared = {"format_version": 1, "training_state": {"step": 400}, "partial": []}
    cell = {
        "length": 1024,
        "score": 0.5,
        "mean_tokens": 900,
        "beyond_context": False,
        "by_depth": [{"score": 0.5, "samples": 2}],
    }
    needles = {
        "settings": {"lengths": [1024]},
        "depth_edges": [0, 1],
        "tasks": {f"niah_single_{n}": [cell] for n in (1, 2, 3)},
    }
    (run / "eval.json").write_text(json.dumps(shared | {"results": results}))
    (run / "niah.json").write_text(json.dumps(shared | needles))
    return run


def test_a_report_is_self_contained_and_names_stay_text(cli, tmp_path):
    runs = [add_results(write_run(tmp_path / "_base")), add_results(write_run(tmp_path / ODD, 1.42))]
    cli("report", *runs, "--out", tmp_path / "out").ok()
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "1.42×" in page
    assert "the paper&#x27;s" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    figures = {path.stem for path in (tmp_path / "out" / "figures").iterdir()}
    assert len(figures) == page.count("<img") == 4
    assert all(
        (tmp_path / "out" / "figures" / f"{stem}.{kind}").exists() for stem in figures for kind in ("pdf", "csv")
    )
    latex = (tmp_path / "out" / "tables" / "runs.tex").read_text()
    assert r"\$\textbackslash{}frac\{a\_b\}\$ \& 100\%" in latex
    for file in (tmp_path / "out").rglob("*.csv"):
        assert not [cell for row in csv.reader(file.read_text().splitlines()) for cell in row if cell.startswith("=")]


def test_the_papers_figures_stand_beside_a_matching_preset(cli, tmp_path):
    runs = [
        add_results(write_run(tmp_path / kind, speed, preset=f"{kind}_2048_20B"))
        for kind, speed in (("std", 1), ("ma", 1.3))
    ]
    cli("report", *runs, "--out", tmp_path / "out").ok()
    tables = {path.stem: path.read_text() for path in (tmp_path / "out" / "tables").glob("*.csv")}
    assert re.search(r"the paper's ma_2048_20B,20\.79,.*50\.22", tables["tasks"])
    assert re.search(r"paper's tokens\n.*1\.30×.*1\.16×", tables["efficiency"])
    assert "the paper's MA,4096,51.0,45.4,29.4" in tables["niah"]


def test_each_sweep_keeps_its_own_baseline_and_every_metric_is_shown(cli, tmp_path):
    for sweep, speeds in (("a", (1, 1.2)), ("b", (2, 3))):
        for name, speed in zip(("standard", "ma"), speeds, strict=True):
            run = write_run(tmp_path / sweep / name, speed)
        variants = {name: {"baseline": "standard", "runs": [name]} for name in ("standard", "ma")}
        (tmp_path / sweep / "sweep-index.json").write_text(json.dumps({"format_version": 1, "variants": variants}))
    scores = {"results": {"gsm8k": {"exact_match,strict-match": 0.25}}, "training_state": None, "partial": []}
    (run / "eval.json").write_text(json.dumps({"format_version": 1, **scores}))
    cli("report", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out").ok()
    tables = {path.stem: path.read_text() for path in (tmp_path / "out" / "tables").glob("*.csv")}
    assert [row["tokens"] for row in csv.DictReader(tables["efficiency"].splitlines())] == ["1.20×", "1.50×"]
    assert re.search(r"gsm8k exact_match \(strict-match\)\n.*,25.00", tables["tasks"])
