"""Runs every test that needs a GPU under compute-sanitizer's memory checker, in several processes at once.

The tests that have not passed by the time limit are listed in remaining.txt, beside the logs, for --only to go on with.
Arguments that are not listed here go to pytest.
"""

import argparse
import collections
import enum
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

TESTS = pathlib.Path(__file__).resolve().parent
LANE = TESTS / "sanitize_lane.py"
# Parts of the names of other libraries' kernels, which take most of the time if checked. Ours are not mangled.
FOREIGN_KERNELS = ["_Z", "nvjet", "xmma", "cudnn", "triton"]

Journal = list[dict[str, Any]]  # as sanitize_lane.py describes it


class Verdict(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    SUSPECT = "ran in a process with memory errors"
    UNCONFIRMED = "ran in a process that crashed or was killed"
    NO_TURN = "did not get their turn"


def main(arguments: list[str] | None = None, clock: Callable[[], float] = time.monotonic) -> int:
    began = clock()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lanes", type=int, choices=range(2, 11), default=7, help="how many processes share the tests")
    parser.add_argument("--limit-seconds", type=float, default=570, help="when to kill them; inf for never")
    parser.add_argument("--grace-seconds", type=float, default=60, help="how long before that they stop testing")
    parser.add_argument("--only", type=pathlib.Path, metavar="FILE", help="run only the tests listed, one a line")
    parser.add_argument("--logs", type=pathlib.Path, default=TESTS.parents[1] / "target/sanitize-kernels")
    options, pytest_arguments = parser.parse_known_args(arguments)
    if not 0 <= options.grace_seconds < options.limit_seconds:
        parser.error("--grace-seconds must be from 0 to below --limit-seconds")
    try:
        only = [line for line in options.only.read_text().splitlines() if line] if options.only else None
    except OSError as error:
        parser.error(f"cannot read the list for --only: {error}")
    if only == []:
        parser.error(f"{options.only} lists no tests, so none remain: leave out --only to run them all")
    if not has_gpu():
        parser.error("PyTorch finds no NVIDIA GPU, so every test would be skipped")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH: it comes with the CUDA toolkit")

    options.logs.mkdir(parents=True, exist_ok=True)
    logs = [options.logs / f"lane-{lane}.log" for lane in range(options.lanes)]
    results = run(logs, only, pytest_arguments, lambda: began + options.limit_seconds - clock(), options.grace_seconds)

    tests = [test for _, journal in results for entry in journal for test in entry.get("tests", ())]
    verdicts = dict.fromkeys(tests, Verdict.NO_TURN)
    for log, (status, journal) in zip(logs, results, strict=True):
        text = log.read_text(errors="replace")
        verdicts |= (own := judge(status, text, journal))
        fine = status == 0 or (status == 5 and not own)  # pytest's status for no tests
        print(f"{log}: {tally(own)}", *text.splitlines()[-2 if fine else -15 :], sep="\n    ")
    return report(verdicts, options.logs / "remaining.txt")


def has_gpu() -> bool:
    import torch  # not before the clock has started: it can take a while

    return torch.cuda.is_available()


def run(
    logs: list[pathlib.Path],
    only: list[str] | None,
    pytest_arguments: list[str],
    seconds_left: Callable[[], float],
    grace_seconds: float,
) -> list[tuple[int | None, Journal]]:
    """Each lane's exit status, or None if it had to be killed, and its journal."""
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        journals = [pathlib.Path(folder, f"{lane}.jsonl") for lane in range(len(logs))]
        stop_file = pathlib.Path(folder, "stop")
        try:
            for lane, (log, journal) in enumerate(zip(logs, journals, strict=True)):
                journal.touch()
                settings = journal.with_suffix(".json")
                share = {"number": lane, "lanes": len(logs), "only": only}
                settings.write_text(json.dumps(share | {"journal": str(journal), "stop_file": str(stop_file)}))
                processes.append(start(lane, settings, log, pytest_arguments))
            while (left := seconds_left()) > 0 and any(process.poll() is None for process in processes):
                if left <= grace_seconds:
                    stop_file.touch()
                time.sleep(0.1)
            statuses = [process.poll() for process in processes]
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        # What follows the last newline is empty, or was cut short by the kill.
        entries = [[json.loads(line) for line in journal.read_text().split("\n")[:-1]] for journal in journals]
    return list(zip(statuses, entries, strict=True))


def start(lane: int, settings: pathlib.Path, log: pathlib.Path, pytest_arguments: list[str]) -> subprocess.Popen[bytes]:
    command = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"]
    # PyTorch probes the driver with calls that may fail, and we check the status of each of ours.
    command += ["--report-api-errors=no"]
    # To trace the host's calls, the checker holds on to Python's frames, and so to every test's tensors.
    command += ["--show-backtrace=device"]
    command += ["--launch-timeout=0"]  # Importing PyTorch from a cold disk can outlast the default of 10 s.
    command += [f"--kernel-name-exclude=kns={name}" for name in FOREIGN_KERNELS]
    command += [sys.executable, "-u", str(LANE), str(settings), str(TESTS), "-v", "--durations=30"]
    environment = {**os.environ, "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if lane > 0:  # each tensor is then an allocation of its own, whose ends the checker knows
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("wb") as file:
        return subprocess.Popen(
            command + pytest_arguments, stdout=file, stderr=file, env=environment, start_new_session=True
        )


def judge(status: int | None, log: str, journal: Journal) -> dict[str, Verdict]:
    """The tests that a lane began. One passes only if the checker's summary covers it, and finds nothing."""
    outcomes = {entry["test"]: entry["outcome"] for entry in journal if "test" in entry}
    # The checker can exit with 0, and count no errors, when its program has crashed.
    ended = any("ended" in entry for entry in journal)
    if "ERROR SUMMARY: 0 errors" not in log:
        ran = Verdict.SUSPECT if "ERROR SUMMARY:" in log or "========= Invalid" in log else Verdict.UNCONFIRMED
    elif ended and (status == 0 or (status == 1 and "failed" in outcomes.values())):
        ran = Verdict.PASSED
    else:
        ran = Verdict.UNCONFIRMED
    if status is not None and not ended:
        unfinished = Verdict.FAILED
    else:
        unfinished = Verdict.SUSPECT if ran == Verdict.SUSPECT else Verdict.NO_TURN
    meanings = {"passed": ran, "skipped": Verdict.SKIPPED, "failed": Verdict.FAILED, "started": unfinished}
    return {test: meanings[outcome] for test, outcome in outcomes.items()}


def report(verdicts: dict[str, Verdict], remaining: pathlib.Path) -> int:
    """Prints the result, lists the tests that are still to pass in ``remaining``, and returns the exit status."""
    if not verdicts:
        print("No test was collected: see the logs.")
        return 1
    for test, verdict in verdicts.items():
        if verdict == Verdict.FAILED:
            print(f"FAILED {test}")
    print(f"Of {len(verdicts)} tests, {tally(verdicts)}.")
    left = [test for test, verdict in verdicts.items() if verdict not in (Verdict.PASSED, Verdict.SKIPPED)]
    remaining.write_text("".join(f"{test}\n" for test in left))
    if left:
        print(f"To go on with the {len(left)} that have not passed, run again with --only {remaining}")
    return 0 if not left and Verdict.PASSED in verdicts.values() else 1


def tally(verdicts: dict[str, Verdict]) -> str:
    counts = collections.Counter(verdicts.values())
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]) or "no tests"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # The lanes are in sessions of their own: end them too.
    sys.exit(main())
