import gc
import subprocess
import sys
import weakref

import numpy as np

from pretrain.runtime import waiting

# Like a tensor's, this garbage gives up the GIL when it is collected.
SAMPLING = """
import gc, threading, time
from pretrain.runtime import waiting

def sample():
    for _ in range(300):
        waiting.sample()

gc.callbacks.append(lambda *_: time.sleep(1e-5))
gc.set_threshold(1)
threads = [threading.Thread(target=sample) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(gc.isenabled())
"""
BLOCKING = """
import threading
from concurrent.futures import ThreadPoolExecutor
from pretrain.runtime import waiting

def sample_in(function):
    while True:
        with waiting.current_frames() as frames:
            if frames[threading.main_thread().ident].f_code.co_name == function:
                break
    print(*waiting.sample())

def launch():
    full_queue.acquire()

(full_queue := threading.Lock()).acquire()
with ThreadPoolExecutor(1) as loader:
    loader.submit(int).result()
    loader.submit(sample_in, "wait").result()
    loader.submit(sample_in, "launch")
    loader.submit(full_queue.release)
    launch()
"""


def test_sampling_stacks_while_garbage_is_collected_does_not_deadlock():
    done = subprocess.run([sys.executable, "-c", SAMPLING], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_sample_keeps_no_locals_alive():
    def step():
        activations = np.zeros(1)
        waiting.sample()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


def test_waiting_for_the_loader_is_told_from_a_launch_that_blocks():
    done = subprocess.run([sys.executable, "-c", BLOCKING], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("False True\nFalse False\n", "")
