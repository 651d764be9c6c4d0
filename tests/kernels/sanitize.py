"""Runs every test that needs a GPU under compute-sanitizer's memory checker, in several processes at once.

Arguments that are not listed here go to pytest.
"""

import argparse
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time

import torch

TESTS = pathlib.Path(__file__).resolve().parent
# Parts of the names of other libraries' kernels, which take most of the time if checked. Ours are not mangled.
FOREIGN_KERNELS = ["_Z", "nvjet", "xmma", "cudnn", "triton"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lanes", type=int, choices=range(2, 11), default=7, help="how many processes share the tests")
    parser.add_argument("--limit-seconds", type=float, default=570, help="when to stop them, which counts as failure")
    parser.add_argument("--logs", type=pathlib.Path, default=TESTS.parents[1] / "target/sanitize-kernels")
    options, pytest_arguments = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU, so every test would be skipped")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH: it comes with the CUDA toolkit")

    options.logs.mkdir(parents=True, exist_ok=True)
    logs = [options.logs / f"lane-{lane}.log" for lane in range(options.lanes)]
    deadline, processes = time.monotonic() + options.limit_seconds, []
    try:
        for lane, log in enumerate(logs):
            processes.append(start(lane, options.lanes, log, pytest_arguments))
        statuses = [wait(process, deadline) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    verdicts = set()
    for log, status in zip(logs, statuses, strict=True):
        text = log.read_text(errors="replace")
        verdicts.add(verdict := judge(status, text))
        print(f"{log}: {verdict}", *text.splitlines()[-2 if verdict == "passed" else -15 :], sep="\n    ")
    return 0 if verdicts - {"ran no tests"} == {"passed"} else 1


def judge(status: int | None, log: str) -> str:
    """The checker can exit with 0 when its program has crashed, so both must also have printed their summaries."""
    if status is None:
        return "ran out of time"
    summary = re.search(r"^=+ (.*) in [\d.]+s.* =+$", log, re.MULTILINE)
    if not summary or "failed" in summary[1] or "error" in summary[1] or "ERROR SUMMARY: 0 errors" not in log:
        return "failed"
    if "passed" not in summary[1]:
        return "ran no tests"
    return "passed" if status == 0 else "failed"


def start(lane: int, lanes: int, log: pathlib.Path, pytest_arguments: list[str]) -> subprocess.Popen[bytes]:
    command = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"]
    # PyTorch probes the driver with calls that may fail, and we check the status of each of ours.
    command += ["--report-api-errors=no"]
    # To trace the host's calls, the checker holds on to Python's frames, and so to every test's tensors.
    command += ["--show-backtrace=device"]
    command += ["--launch-timeout=0"]  # Importing PyTorch from a cold disk can outlast the default of 10 s.
    command += [f"--kernel-name-exclude=kns={name}" for name in FOREIGN_KERNELS]
    command += [sys.executable, "-u", "-m", "pytest", str(TESTS), f"--lane={lane}/{lanes}", "-v", "--durations=10"]
    environment = {**os.environ, "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if lane > 0:  # each tensor is then an allocation of its own, whose ends the checker knows
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("wb") as file:
        return subprocess.Popen(
            command + pytest_arguments, stdout=file, stderr=file, env=environment, start_new_session=True
        )


def wait(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None


if __name__ == "__main__":
    sys.exit(main())
