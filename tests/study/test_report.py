import csv
import json
import re

from tests.support.runs import add_results, write_run

ODD = r"=1+1 <script>alert(1) $\frac{a_b}$ & 100%"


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
    assert [row["tokens"] for row in csv.DictReader(tables["efficiency"].splitlines())] == [
        "at least 1.20×",
        "at least 1.50×",
    ]
    assert re.search(r"gsm8k exact_match \(strict-match\)\n.*,25.00", tables["tasks"])


def report(cli, tmp_path, *folders):
    cli("report", *folders, "--out", tmp_path / "out").ok()
    tables = {path.stem: path.read_text() for path in (tmp_path / "out" / "tables").glob("*.csv")}
    return (tmp_path / "out" / "report.html").read_text(), tables


def test_other_tokenizers_are_kept_apart_and_other_text_has_a_note(cli, tmp_path):
    base, other_text = write_run(tmp_path / "base"), write_run(tmp_path / "text", 1.2, data="b")
    page, tables = report(cli, tmp_path, base, other_text)
    assert "differ in data, so their losses may not be comparable" in page
    assert tables.keys() == {"runs", "efficiency"}

    page, tables = report(cli, tmp_path, base, write_run(tmp_path / "words", 1.2, data="c", tokenizer="u"))
    assert "different tokenizers" in page
    assert [name for name, text in sorted(tables.items()) if "words" in text] == ["runs-2"]
    assert "base," not in tables["runs-2"] and "efficiency" not in tables, "the first report's table must not stay"


def test_a_sweeps_runs_are_pooled_only_if_they_are_finished_seeds(cli, tmp_path):
    for seed, settings in enumerate([[], [], ["optimizer.lr=0.5"]]):
        write_run(tmp_path / "sweep" / f"s{seed}", 1 + seed / 100, f"seed={seed}", *settings)
    write_run(tmp_path / "sweep" / "s3", 9, "seed=3", state="running")
    index = {"format_version": 1, "variants": {"a": {"baseline": None, "runs": ["s0", "s1", "s2", "s3"]}}}
    (tmp_path / "sweep" / "sweep-index.json").write_text(json.dumps(index))
    page, tables = report(cli, tmp_path, tmp_path / "sweep")
    assert [row[:2] for row in csv.reader(tables["runs"].splitlines())][1:] == [["a (s0)", "2"], ["a (s2)", "1"]]
    assert "0.5 in s2" in page
    assert "s3 is dead" in page


def test_verify_notices_that_a_report_is_out_of_date(cli, tmp_path):
    run = write_run(tmp_path / "a")
    report(cli, tmp_path, run)
    cli("verify", tmp_path / "out").ok()
    add_results(run)
    outcome = cli("verify", tmp_path / "out")
    assert (outcome.code, "Write the report again" in outcome.out) == (1, True)
