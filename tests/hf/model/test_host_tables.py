import multiprocessing
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pretrain.hf.model.host_tables import Arrivals, HostTables, Prefetch
from pretrain.model.spec.table_index import TokenIndex
from pretrain.model.spec.tables import MEMORY, TableSet

SHAPE, NAME = (32_000, 1024), "layers.0.attn.m_proj"
IDS = torch.tensor([5, 9_000, 31_999])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "model.safetensors"
    save_file({f"{NAME}.weight": torch.arange(SHAPE[0], dtype=torch.float32)[:, None].repeat(1, SHAPE[1])}, path)
    return path


def mapped(file):
    tables = HostTables([TableSet(MEMORY, TokenIndex(SHAPE[0]), 1, SHAPE[1], layers=(0,))], mapped=True)
    tables.load([str(file)], torch.float32)
    return tables


def first_column(tables):
    return Arrivals(tables, [NAME], IDS, torch.float32, Prefetch(1, 1)).rows(NAME)[:, 0].tolist()


def test_mapped_tables_bring_in_little_but_the_touched_rows(file):
    tables = mapped(file)
    assert first_column(tables) == IDS.tolist()
    resident = re.findall(rf"{re.escape(str(file))}\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    assert 0 < 1024 * sum(map(int, resident)) < file.stat().st_size / 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_server_gets_a_worker_of_its_own(file):
    tables = mapped(file)
    wanted = first_column(tables)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(first_column(tables) != wanted))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
