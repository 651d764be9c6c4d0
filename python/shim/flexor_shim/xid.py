"""Collects the Xids of a worker's GPUs. `agent/src/xid.rs` classifies them.

An Xid is the driver's report of an error. It goes to the kernel's log and to NVML, and never to the worker.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from . import cuda, nvml

#: `nvmlEventTypeXidCriticalError`
_XID_EVENTS = 8
_FALLEN_OFF_THE_BUS = 79
_WAIT_MS = 1000
#: How long after a GPU's error its Xids may yet come.
_LINGER_S = 0.3
_GPU_ERROR = re.compile(r"CUDA (driver )?error(?!: out of memory)|CUDNN_STATUS|ncclUnhandledCudaError")


class XidListener:
    """Calls `report` with each Xid and its GPU, from a thread of its own, since the worker may be about to die.

    Other GPUs of the machine may be another job's, so it listens only to those that this process uses.
    """

    def __init__(self, report: Callable[[int, str], None]) -> None:
        self._report = report
        self._devices: set[int] = set()

    def follow_devices(self) -> None:
        """Begin to listen to the GPUs that have come into use. Their earlier Xids are missed."""
        for device in set(cuda.devices_in_use()) - self._devices:
            if not self._devices:
                atexit.register(_linger, os.getpid())
            self._devices.add(device)
            _thread.start_new_thread(self._listen, (cuda.uuid_of(device),))

    def _listen(self, gpu: str) -> None:
        with contextlib.suppress(Exception):
            if (library := nvml.library()) and _relay(library, gpu, self._report) == nvml.GPU_IS_LOST:
                self._report(_FALLEN_OFF_THE_BUS, gpu)


def _linger(pid: int) -> None:
    """Delay the exit after a GPU error. The script sees it before NVML does, and exiting would stop the listeners."""
    if os.getpid() == pid and _GPU_ERROR.search(str(getattr(sys, "last_value", ""))):
        time.sleep(_LINGER_S)


def _relay(library: Any, gpu: str, report: Callable[[int, str], None]) -> int:
    """Report Xids until NVML fails, and return its error."""
    import ctypes

    class Event(ctypes.Structure):
        _fields_ = (
            ("device", ctypes.c_void_p),
            ("type", ctypes.c_ulonglong),
            ("data", ctypes.c_ulonglong),
            ("gpu_instance", ctypes.c_uint),
            ("compute_instance", ctypes.c_uint),
        )

    device = ctypes.c_void_p()
    events = ctypes.c_void_p()
    event = Event()
    result: int = (
        library.nvmlDeviceGetHandleByUUID(gpu.encode(), ctypes.byref(device))
        or library.nvmlEventSetCreate(ctypes.byref(events))
        or library.nvmlDeviceRegisterEvents(device, ctypes.c_ulonglong(_XID_EVENTS), events)
    )
    while result in (nvml.SUCCESS, nvml.TIMEOUT):
        result = library.nvmlEventSetWait_v2(events, ctypes.byref(event), _WAIT_MS)
        if result == nvml.SUCCESS and event.type == _XID_EVENTS:
            report(event.data, gpu)
    return result
