import pytest

from pretrain.tables.worker import Worker


def test_nothing_is_read_after_a_failed_update():
    worker, done = Worker(lambda: None), []
    worker.submit(done.append, "first")
    worker.submit(lambda: 1 / 0)
    later = worker.submit(done.append, "later")
    worker.drain(10)
    for wait in (later.result, worker.wait):
        with pytest.raises(ZeroDivisionError):
            wait()
    assert done == ["first"]
