import pytest

from tests.support.commands import Job

# Saves fall on steps where CPUAdam, left alone, would round differently after a restart.
LONG = ["train.steps=60", "checkpoint.every_steps=5", "validation.every_steps=20"]


@pytest.fixture
def job(tmp_path, corpus):
    return Job(tmp_path, corpus, *LONG)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, corpus):
    job = Job(tmp_path_factory.mktemp("undisturbed"), corpus, *LONG)
    job.run("checkpoint.milestone_every_steps=25", ranks=2).ok()
    return job
