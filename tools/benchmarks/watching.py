"""What watching a run costs rank 0: CPU time in the threads and calls that look for spikes, slow ranks and requests.

It is a rank's program, so start it with any launcher: torchrun --nproc-per-node 2 watching.py --config ma_tiny
"""

import functools
import threading
import time
from collections import Counter

from pretrain.cli.rank import main
from pretrain.runs.outliers import Outliers
from pretrain.runs.slow_ranks import SlowRanks
from pretrain.runs.spikes import SpikeFinder
from pretrain.runtime import toolchain

toolchain.use_node_local_caches()

from pretrain.train import loop  # noqa: E402
from pretrain.train.step_log import StepLog  # noqa: E402

THREADS = ("_sample", "_watch", "watch")
spent = Counter()


def counted(owner, name):
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*arguments, **options):
        start = time.thread_time()
        result = function(*arguments, **options)
        spent[function.__qualname__] += time.thread_time() - start
        return result

    setattr(owner, name, call)


def thread_seconds():
    watching = [thread for thread in threading.enumerate() if thread.name.endswith(tuple(f"({n})" for n in THREADS))]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in watching)


def train(self, train=loop.Loop._train):
    start, threads, first = time.monotonic(), thread_seconds(), self._state.step
    train(self)
    seconds, steps, threads = time.monotonic() - start, self._state.step - first, thread_seconds() - threads
    if self._directory:
        print(f"a step: {1000 * seconds / steps:.1f} ms")
        print(f"threads: {threads / seconds:.2%} of the time")
        print(f"calls: {1000 * spent.total() / steps:.3f} ms a step, {spent.total() / seconds:.2%} of the time")
        print({name: round(1000 * own / steps, 3) for name, own in spent.items()})


for owner, names in {
    Outliers: ("add", "is_outlier"),
    SpikeFinder: ("add",),
    SlowRanks: ("add", "blame"),
    StepLog: ("report",),
    loop: ("trouble_of",),
}.items():
    for name in names:
        counted(owner, name)
loop.Loop._train = train
main()
