import pytest

from pretrain.config.schema import DataConfig
from pretrain.data.prepare.pipeline import prepare


@pytest.fixture
def make(tmp_path, prepared):
    def make(files, out="out", workers=2, part=None, shard_bytes=2**28, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        defaults = {
            "source": [str(tmp_path / name) for name in files],
            "tokenizer": str(prepared),
            "validation_fraction": 0.1,
        }
        data = DataConfig(path=str(tmp_path / out), **defaults | settings)
        return prepare(data, workers=workers, part=part, shard_bytes=shard_bytes)

    return make
