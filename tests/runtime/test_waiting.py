import gc
import subprocess
import sys
import weakref

import numpy as np

from pretrain.runtime.waiting import is_waiting_for_peers

# Like a tensor's, this garbage gives up the GIL when it is collected.
SAMPLING = """
import gc, threading, time
from pretrain.runtime.waiting import is_waiting_for_peers

def sample():
    for _ in range(300):
        is_waiting_for_peers()

gc.callbacks.append(lambda *_: time.sleep(1e-5))
gc.set_threshold(1)
threads = [threading.Thread(target=sample) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(gc.isenabled())
"""


def test_sampling_stacks_while_garbage_is_collected_does_not_deadlock():
    done = subprocess.run([sys.executable, "-c", SAMPLING], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_sample_keeps_no_locals_alive():
    def step():
        activations = np.zeros(1)
        is_waiting_for_peers()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
