"""Settings for every test and for all that it starts."""

import gc
import os


def pytest_configure():
    # Tests run more ranks than there are cores. A thread of gloo's that wakes would then preempt the holder of its
    # lock, and spin. Under this policy it waits its turn.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    # The Trainer collects garbage whenever it starts, and Loop searches the heap. Both skip what is frozen, which here
    # is PyTorch and the other imports.
    gc.freeze()
