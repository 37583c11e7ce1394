import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from vkdelegate.runtime import load
from vkdelegate.serialization.cache import cache_entries, read_cache, write_cache
from vkdelegate.serialization.files import digest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))


def run_small_model(_=None):
    with load(Path(__file__).with_name("graph_v1.pte")) as program:
        assert program.run(np.ones((1, 2), np.float32))[0].tolist() == [13, 17]


def test_the_least_recently_used_entries_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE_MB", "0.1")
    (tmp_path / "plans").mkdir()
    (tmp_path / "plans/holiday.txt").write_bytes(bytes(200_000))
    for number in range(40):
        write_cache("plans", digest(str(number)), bytes(9000))
        os.utime(tmp_path / "plans" / digest(str(number)), (number, number))
        assert read_cache("plans", digest("0"))
        assert sum(status.st_size for status in cache_entries().values()) <= 100_000
    assert read_cache("plans", digest("1")) is None and (tmp_path / "plans/holiday.txt").exists()


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "file/cache"))
    run_small_model()


def test_loads_that_write_and_evict_at_the_same_time(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE_MB", "0.02")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_small_model, range(3)))
