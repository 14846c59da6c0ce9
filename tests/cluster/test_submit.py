import pytest

from tests.support.commands import ROOT, run

SUBMIT = ["submit", "--config", "ma_2048_20B", "--nodes", 4, "--dry-run"]


def test_a_dry_run_prints_the_job_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USER", "me")
    monkeypatch.setenv("PRETRAIN_SITE", str(ROOT / "launch" / "site.example.json"))
    script = cli(*SUBMIT, "--account", "a; b {{setup}}", "--time", "2-0", "--sbatch", "--mail-type=END").ok().out
    wanted = [
        "nodes=4",
        "ntasks-per-node=8",
        "gpus-per-node=8",
        "time=2-0",
        "partition=h800",
        "qos=normal",
        "mail-type=END",
    ]
    assert {f"#SBATCH --{option}" for option in [*wanted, 'account="a; b {{setup}}"', "signal=USR1@600"]} <= set(
        script.splitlines()
    )
    assert "\nmodule load cuda gcc\n" in script
    assert "JOB=/scratch/me/runs/ma_2048_20B/slurm/" in script
    assert not any(tmp_path.iterdir())
    run(["bash", "-n"], input=script).ok()


def test_another_way_to_ask_for_memory_replaces_ours(cli):
    script = cli(*SUBMIT, "--sbatch", "mem-per-cpu=8G", "--sbatch", "exclusive").ok().out
    assert "#SBATCH --mem-per-cpu=8G\n#SBATCH --exclusive\n" in script
    assert "--mem=" not in script


def test_a_short_limit_shortens_the_lead(cli):
    assert "--signal=USR1@150\n" in cli(*SUBMIT, "--time", "10:00").ok().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--partition", "a\nrm x"], "line break"),
        (["--sbatch", "nodes=3"], "is set from --nodes"),
        (["--sbatch", "-p x"], "long name"),
        (["--gpus-per-node", 3], "must divide the number of tasks per node, 3"),
        (["--site", "nowhere.json"], "nowhere.json"),
    ],
)
def test_bad_options(cli, options, message):
    cli(*SUBMIT, *options).refused(message)


def test_a_site_option_of_the_wrong_kind(cli, tmp_path):
    (tmp_path / "site.json").write_text('{"sbatch": {"qos": null}}')
    cli(*SUBMIT, "--site", tmp_path / "site.json").refused("site.json: sbatch.qos: give text, a whole number")


def test_missing_data_is_found_before_the_queue(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*SUBMIT[:-1]).refused("pretrain prepare --config ma_2048_20B")


def test_a_dry_run_warns_of_what_a_submission_would_refuse(cli, tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.json").write_text('{"gpu": "H800"}')
    huge = ["--set", "train.micro_batch_size=256", "--set", "train.global_batch_size=4096", "--site", "site.json"]
    warnings = cli(*SUBMIT, *huge).ok().err
    assert "pretrain prepare --config ma_2048_20B" in warnings
    assert "GiB per GPU" in warnings
    assert "GiB per GPU" in cli(*SUBMIT, *huge[:-2]).ok().err
    assert "pretrain prepare" in cli("sweep", "cpu", "--out", "out", "--dry-run").ok().err
    cli(
        *SUBMIT[:-1], *huge, "--set", f"data.path={corpus}", "--set", "data.seq_len=1", "--set", "model.num_layers=999"
    ).refused("GiB per GPU")


def test_a_run_that_cannot_resume_is_refused_before_the_queue(cli, undisturbed):
    submit = ["submit", *undisturbed.arguments("optimizer.lr=0.5"), "--nodes", 1, "--gpus-per-node", 0]
    cli(*submit).refused("optimizer.lr: 0.01 in the checkpoint")
    outcome = cli(*submit, "--allow-changes", "--from-step", 25, "--dry-run").ok()
    assert 'config.json" --allow-changes --from-step=25\n' in outcome.out
