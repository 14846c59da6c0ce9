"""What is certain to happen before what, on host threads and on streams.

A lane is one thread's own work, or the work that one thread queues on one stream. A clock counts each lane's work.
Two threads that share a stream are ordered only if the host ordered their launches, so no verdict depends on timing.
"""

import threading
from collections import Counter
from typing import NamedTuple


class Lane(NamedTuple):
    thread: "Thread"
    stream: "Stream | None"

    def __str__(self):
        return f"{self.thread.name}'s {self.stream.name} stream" if self.stream else self.thread.name


def latest(first, second):
    return first | {lane: count for lane, count in second.items() if count > first.get(lane, 0)}


class Thread:
    """What one host thread knows. Clocks are replaced and never changed, so they can be shared."""

    def __init__(self):
        # A pool's threads are named after it, with a number.
        self.name = threading.current_thread().name.removesuffix("_0")
        self.stream, self.waits = MAIN, 0
        self._finished, self._queued, self._counts = {}, {}, Counter()

    def tail(self, stream):
        """All that precedes whatever this thread queues next on `stream`."""
        return latest(self._finished, self._queued.get(stream, {}))

    def advance(self, stream):
        """Does one piece of work on `stream`, or on the host if that is None. Returns its lane and its clock."""
        lane = Lane(self, stream)
        self._counts[lane] += 1
        clock = self.tail(stream) | {lane: self._counts[lane]}
        if stream:
            self._queued[stream] = clock
        else:
            self._finished = clock
        return lane, clock

    def queue_wait(self, stream, clock):
        self._queued[stream] = latest(self._queued.get(stream, {}), clock)

    def wait_for(self, *clocks):
        self.waits += 1
        for clock in clocks:
            self._finished = latest(self._finished, clock)

    def wait_for_device(self):
        self.wait_for(*self._queued.values())

    def knowledge(self):
        return self._finished, dict(self._queued)

    def learn(self, finished, queued):
        """Work that the other thread has only queued does not count as finished."""
        self._finished = latest(self._finished, finished)
        for stream, clock in queued.items():
            self.queue_wait(stream, clock)


class Threads(threading.local):
    def __init__(self):
        self.own = Thread()


def this_thread():
    return THREADS.own


class Stream:
    """torch's streams do not wait for the default one, nor it for them."""

    def __init__(self, device=None, priority=0, *, name="side"):
        self.name = name

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._clock = {}

    def record(self, stream=None):
        self._clock = this_thread().tail(stream or this_thread().stream)

    def wait(self, stream=None):
        this_thread().queue_wait(stream or this_thread().stream, self._clock)

    def synchronize(self):
        this_thread().wait_for(self._clock)

    def query(self):
        """The device is as slow as it may be: it has got only as far as the host has waited for."""
        finished = this_thread().tail(None)
        return latest(finished, self._clock) == finished

    def elapsed_time(self, later):
        return 0.0


MAIN = Stream(name="main")
THREADS = Threads()
