import pytest

from tests.support.models import random_export


@pytest.fixture(scope="session")
def untrained(tmp_path_factory, prepared):
    return random_export(tmp_path_factory.mktemp("untrained"), prepared, "data.seq_len=800")[0]
