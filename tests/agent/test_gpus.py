"""What is done about GPUs and NCCL, with stand-ins for both. `tests/nccl` has the real ones."""

import importlib
import json
import random
import subprocess
import sys
import types

import pytest
from harness import ROOT, SCRIPTS, flexor, manifest

SHIM = ROOT / "python" / "shim"

#: The driver has two GPUs, and the process has a context on the second. NVML takes a file's Xid, and is slow to tell.
DRIVER = r"""
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <unistd.h>
    static __thread long context;
    static __thread int mode;
    int cuDeviceGetCount(int *count) { *count = 2; return 0; }
    int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
    int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = device; return 0; }
    int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
    int cuDevicePrimaryCtxRetain(long *out, int device) { *out = (1L << 40) + device; return 0; }
    int cuCtxGetCurrent(long *out) { *out = context; return 0; }
    int cuCtxSetCurrent(long in) { context = in; return 0; }
    int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return 0; }
    int may_query(void) { return context == (1L << 40) + 1 && mode != 0; }

    int nvmlInit_v2(void) { return 0; }
    int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
        *handle = 1L << 40;
        return strcmp(uuid, "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1") ? 6 : 0;
    }
    int nvmlEventSetCreate(long *set) { *set = 1L << 41; return 0; }
    int nvmlDeviceRegisterEvents(long handle, long types, long set) {
        return handle == 1L << 40 && types == 8 && set == 1L << 41 ? 0 : 2;
    }
    int nvmlEventSetWait_v2(long set, long *event, unsigned milliseconds) {
        FILE *file = fopen("xid", "r");
        if (!file) return usleep(10000), 10;
        event[1] = 8;
        fscanf(file, "%ld", &event[2]);
        fclose(file);
        unlink("xid");
        usleep(100000);
        return event[2] ? 0 : 15;
    }
"""

#: In each round its GPU has the next Xid. It dies of the first, and hangs after the others. 0 is a lost GPU.
XIDS = f"""
    import os, pathlib, sys, time, types
    sys.path.insert(0, {str(SCRIPTS)!r})
    import trail

    sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
    os.chdir(trail.FOLDER)
    trail.record("start")
    if codes := sys.argv[trail.count("start") :]:
        pathlib.Path("xid.new").write_text(codes[0])
        os.rename("xid.new", "xid")
        while codes[0] != "31" or os.path.exists("xid"):
            time.sleep(0.005)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""


@pytest.fixture
def driver(trail, script):
    """The variables with which a process loads the stand-in for NVIDIA's libraries."""
    library = trail.folder / "libcuda.so.1"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", library, script(DRIVER, "driver.c")], check=True)
    (trail.folder / "libnvidia-ml.so.1").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(trail.folder)}


@pytest.fixture
def shim(monkeypatch):
    monkeypatch.syspath_prepend(SHIM)
    return lambda name: importlib.import_module(f"flexor_shim.{name}")


@pytest.fixture
def nccl(monkeypatch):
    """Stands in for NCCL's flight recorder, with one group of two."""
    recorder = types.SimpleNamespace(counts=lambda: (-1, -1), entries=[], queries=0)

    def dump(includeCollectives=True):
        recorder.queries += includeCollectives
        status = dict(
            zip(["last_completed_collective", "last_enqueued_collective"], map(str, recorder.counts()), strict=True)
        )
        entries = {"entries": recorder.entries} if includeCollectives else {}
        return json.dumps({**entries, "pg_status": {"0": status}}, separators=",:").encode()

    group = types.SimpleNamespace(group_name="0", size=lambda: 2)
    world = types.SimpleNamespace(_world=types.SimpleNamespace(pg_map=[group]))
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", types.SimpleNamespace(_dump_nccl_trace_json=dump))
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", world)
    return recorder


def entry(record_id, name, collective, p2p=0, retired=False):
    numbers = {"record_id": record_id, "pg_id": 0, "collective_seq_id": collective, "p2p_seq_id": p2p}
    state = {"retired": retired, "state": "completed" if retired else "scheduled", "is_p2p": p2p > 0}
    return {**numbers, **state, "process_group": ["0", ""], "profiling_name": f"nccl:{name}", "input_sizes": [[3]]}


def python(source, env):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env={"PYTHONPATH": SHIM, **env}, capture_output=True, text=True, timeout=120)


def test_only_an_xid_of_broken_hardware_costs_a_pod_and_it_does_so_at_once(local, script, trail, driver):
    env = [{"name": name, "value": value} for name, value in {**driver, "FLEXOR_STANDBY": "0"}.items()]
    job = local(manifest(["python", script(XIDS), 31, 48, 0], env=env, spec={"maxRestarts": 1}))
    assert job.wait(60) == 0
    incidents = [(each["reason"], each["charged"]) for each in job.status["incidents"]]
    assert incidents == [("WorkerFailed", True), ("HardwareFault", False), ("HardwareFault", False)]
    for incident, code in zip(job.status["incidents"], [31, 48, 79], strict=True):
        assert f"Xid {code} on GPU-a1a1a1a1-" in incident["message"]
    assert [each["pod"][-1] for each in trail.events("start")] == ["0", "0", "1", "2"]


def test_events_are_queried_on_the_workers_own_gpu_and_apart_from_any_capture(driver):
    source = """if True:
        import ctypes, sys, types
        from flexor_shim.flight_recorder import FlightRecorder

        def dump(includeCollectives=True):
            if includeCollectives:
                print(ctypes.CDLL("libcuda.so.1").may_query())
            return b'{"pg_status":{"0":{"last_completed_collective":"1","last_enqueued_collective":"2"}}}'

        Module = types.SimpleNamespace
        sys.modules["torch.cuda"] = Module(is_initialized=lambda: True)
        sys.modules["torch._C._distributed_c10d"] = Module(_dump_nccl_trace_json=dump)
        sys.modules["torch.distributed.distributed_c10d"] = Module(_world=Module(pg_map=[]))
        reader = FlightRecorder()
        reader.sample("")
        reader.sample("")
    """
    result = python(source, driver)
    assert result.stdout == "1\n", result.stderr


def test_a_worker_that_moves_has_no_event_queried(shim, nccl):
    reader = shim("flight_recorder").FlightRecorder()
    nccl.counts = lambda: (4, 4)
    for line in range(3):
        reader.sample(f"train.py:{line} in capture")
    assert nccl.queries == 0


def test_a_receive_is_a_wait_and_what_was_batched_or_captured_is_none(shim, nccl):
    reader = shim("flight_recorder").FlightRecorder()
    nccl.counts = lambda: (1, 2)
    nccl.entries = [
        entry(0, "all_gather_into_tensor_coalesced", 1),
        entry(1, "all_reduce", 2, retired=True),
        entry(2, "send 0->1", 2, p2p=1),
        {**entry(3, "coalesced", 2, p2p=1, retired=True), "is_p2p": False},
        entry(4, "recv 0<-1", 2, p2p=2),
    ]
    reader.sample("")
    [wait] = reader.sample("")[1]
    assert (wait["is_p2p"], wait["number"], wait["operations"][0]) == (True, 2, "recv 0<-1")

    nccl.entries = []
    assert reader.sample("torch/distributed/distributed_c10d.py:2610 in recv")[1][0]["is_p2p"]


def test_a_slow_rank_shows_though_steps_are_shorter_than_the_period_of_nccls_watchdog(shim, nccl, monkeypatch):
    """A step takes 47 ms. One rank begins its all-reduce after 2 ms, and the other after 45."""
    clock = types.SimpleNamespace(now=1.0)
    monkeypatch.setattr(shim("straggler").time, "sleep", lambda seconds: setattr(clock, "now", clock.now + seconds))
    monkeypatch.setattr(shim("straggler").os, "urandom", random.Random(0).randbytes)

    def busy_time(work):
        nccl.counts = lambda: (int(clock.now // 0.1 * 0.1 / 0.047), int((clock.now - work) / 0.047) + 1)
        sampler = shim("straggler").BusyTimeSampler(lambda: int(clock.now / 0.047))
        windows = []
        while len(windows) < 3:
            clock.now += sampler.next_interval()
            if (percent := sampler.sample()) is not None:
                windows.append(percent)
        return windows

    assert min(busy_time(0.045)) >= max(busy_time(0.002)) + 20, "the coordinator's margin"
    assert nccl.queries == 0


def test_a_pod_whose_gpu_is_missing_does_not_pass_its_health_check_on_the_cpu():
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    pod = {"FLEXOR_JOB_UID": "1", "FLEXOR_VENDOR": "nvidia", "FLEXOR_DEVICE": "cuda", "FLEXOR_BACKEND": "nccl"}
    env = {**alone, **pod, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = python("from flexor_shim import health_check; health_check.run()", env)
    assert result.returncode == 1 and "asks for cuda devices, and PyTorch finds none" in result.stderr


@pytest.mark.parametrize(
    ("env", "passes"), [({}, False), ({"CUDA_VISIBLE_DEVICES": ""}, True), ({"FLEXOR_JOB_UID": "1"}, True)]
)
def test_a_node_with_the_driver_and_no_gpu_fails_its_health_check_unless_it_is_to_train_on_cpus(driver, env, passes):
    source = """if True:
        from types import SimpleNamespace as Module
        from flexor_shim import health_check
        print(health_check._choose_device(Module(cuda=Module(is_available=lambda: False), version=Module(cuda="13.0"))))
    """
    result = python(source, {**driver, **env})
    assert ("cpu" in result.stdout, "finds no GPU" in result.stderr) == (passes, not passes)


@pytest.mark.parametrize(("env", "expected"), [({}, "500\n"), ({"TORCH_FR_DUMP_TEMP_FILE": "dump"}, "")])
def test_nccls_watchdog_sleeps_only_briefly_after_an_error_unless_dumps_are_wanted(env, expected):
    assert flexor("run", "--no-python", "printenv", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", env=env).stdout == expected


def test_nccl_gets_its_own_timeout_and_a_meshs_groups_get_the_worlds(script):
    worker = script("""
        import os, flexor, torch, torch.distributed as dist
        from flexor.runtime import accelerator
        from flexor.accelerate._grid import Grid
        from flexor.strategy import Mesh

        def minutes(group):
            return group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60

        def join_with_gloo(backend, timeout, join=dist.init_process_group):
            assert timeout.total_seconds() == 600 and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
            join("gloo", timeout=timeout)

        accelerator.choose = lambda _: (torch.device("cpu"), "cpu:gloo,cuda:nccl")
        dist.init_process_group = join_with_gloo
        device = flexor.init().device
        assert minutes(dist.group.WORLD) == 30

        dist.distributed_c10d._set_pg_timeout(dist.constants.default_pg_timeout / 6)
        grid = Grid(Mesh(pipeline=2), "none", device)
        assert (minutes(grid.data_group), minutes(grid.pipeline_host_group)) == (5, 5)
    """)
    result = flexor("run", "--nproc-per-node=2", "--max-restarts=0", worker, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
