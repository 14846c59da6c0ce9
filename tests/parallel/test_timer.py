from pretrain.parallel import timer


class ScriptedEvent:
    """An event on a device that has got as far as `now`."""

    times, now = iter(()), 0

    def __init__(self):
        self.time = next(self.times)

    def query(self):
        return self.time <= self.now

    def elapsed_time(self, later):
        assert later.query()
        return 1000 * (later.time - self.time)


def test_phases_add_up_and_unfinished_ones_wait_for_the_next_call(monkeypatch):
    monkeypatch.setattr(timer, "HostEvent", ScriptedEvent)
    monkeypatch.setattr(ScriptedEvent, "times", iter([0, 1, 3, 7, 15, 31, 63]))
    phases = timer.PhaseTimer(on_gpu=False)
    with phases.phase("backbone"), phases.phase("rows"):
        pass
    monkeypatch.setattr(ScriptedEvent, "now", 10)
    assert phases.take() == {"other": 1, "backbone": 2, "rows": 4}
    monkeypatch.setattr(ScriptedEvent, "now", 63)
    assert phases.take() == {"backbone": 8, "other": 48}
