import logging
import os
import shutil

# Tests run side by side, and runs that are compared bit for bit need equal thread counts. torch reads it on import.
if not os.environ.get("PRETRAIN_TEST_GPU"):
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from tests.support.commands import LONG, ROOT, Job, Outcome, run
from tests.support.small import write_random_corpus

# The suite gives the same results on a node with GPUs. `make gpu-check` lets tests/gpu see them.
if not os.environ.get("PRETRAIN_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Users' output is buffered, so the tests' must be too.
for name in ("PYTHONUNBUFFERED", "PRETRAIN_SITE", "RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_trust_from_earlier_tests():
    yield
    os.environ.pop("PRETRAIN_TRUST_PLUGINS", None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_random_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("PRETRAIN_TEST_DATA") or ROOT.parent / "shared" / "data"
    if not os.path.isdir(folder):  # noqa: PTH112
        pytest.skip("the public check data is absent (see docs/development.md)")
    return ROOT / folder


@pytest.fixture(scope="session")
def hub_model():
    from pretrain.common.errors import UserError
    from pretrain.data import hub

    def folder(name):
        try:
            return hub.model_folder(name)
        except UserError as error:
            pytest.skip(f"{name} cannot be downloaded here: {error}")

    return folder


@pytest.fixture
def cli(capfd):
    """Runs a `pretrain` command in this process."""
    from pretrain.cli.main import main

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code or 0, *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Real text under a tokenizer small enough for the tests' model."""
    from pretrain.config.schema import DataConfig
    from pretrain.data.prepare.pipeline import prepare
    from tests.support.texts import speeches

    folder = tmp_path_factory.mktemp("prepared")
    (folder / "text.txt").write_text("\n\n".join(speeches(12)), encoding="utf-8")
    settings = {"split_text": "paragraph", "train_tokenizer": 400, "validation_fraction": 0.1}
    prepare(DataConfig(path=str(folder / "data"), source=[str(folder / "text.txt")], **settings))
    return folder / "data"


@pytest.fixture(scope="session")
def chats(tmp_path_factory, prepared):
    """Conversations, under the tokenizer of `prepared`."""
    from pretrain.config.schema import DataConfig
    from pretrain.data.prepare.pipeline import prepare
    from tests.support.texts import conversations, json_lines

    folder = tmp_path_factory.mktemp("chats")
    (folder / "a.jsonl").write_bytes(json_lines(conversations(150), "messages"))
    settings = {"tokenizer": str(prepared), "validation_fraction": 0.1}
    prepare(DataConfig(path=str(folder / "data"), source=[str(folder / "a.jsonl")], **settings))
    return folder / "data"


@pytest.fixture(scope="session")
def trained(tmp_path_factory, prepared):
    """A finished MA run on real text, made at TP2."""
    settings = ["model.vocab_size=401", "train.steps=12", "parallel.tensor=2", "parallel.table_update=touched"]
    job = Job(tmp_path_factory.mktemp("trained"), prepared, *settings)
    job.run(ranks=2).ok()
    return job.path


@pytest.fixture(scope="session")
def exports(tmp_path_factory, prepared):
    from tests.support.models import Exports

    return Exports(tmp_path_factory, prepared)


@pytest.fixture(params=["llama", "ma"])
def either(request, exports):
    return exports("model.attention=standard") if request.param == "llama" else exports()


@pytest.fixture
def job(tmp_path, corpus):
    return Job(tmp_path, corpus, *LONG)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, corpus):
    job = Job(tmp_path_factory.mktemp("undisturbed"), corpus, *LONG)
    job.run("checkpoint.milestone_every_steps=25", ranks=2).ok()
    return job


@pytest.fixture
def messages(caplog, monkeypatch):
    """What the package logs, when it is called without a command."""
    monkeypatch.setattr(logging.getLogger("pretrain"), "propagate", True)
    caplog.set_level(logging.INFO, "pretrain")
    return caplog


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount") or run(["mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", disk]).code:
        pytest.skip("mounting a small disk needs root")
    yield disk
    run(["umount", disk])
