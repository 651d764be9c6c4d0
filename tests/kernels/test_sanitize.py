"""What a run under compute-sanitizer reports, on tests that need no GPU and with a stand-in for the checker."""

import os
import signal
import textwrap

import pytest

from . import sanitize
from .sanitize import Verdict

CLEAN = "========= ERROR SUMMARY: 0 errors\n"
ENDED = [{"ended": True}]
CHECKER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
"$@"
status=$?
echo "========= ERROR SUMMARY: 0 errors"
exit $status
"""
PREAMBLE = """
import os, pathlib, signal, time, pytest

HERE = pathlib.Path(__file__).parent

@pytest.fixture
def gpu(request):
    with (HERE / "ran").open("a") as file:
        print(request.node.name, "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, file=file)

def hang_once():
    if not (HERE / "hung").exists():
        (HERE / "hung").touch()
        while True:
            time.sleep(0.01)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the script on some tests. Returns its status, its output and the names of the tests that remain.

    Its clock stands still until a test hangs, and then jumps to ``hung_at`` seconds.
    """
    (tmp_path / "compute-sanitizer").write_text(CHECKER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n large\n graph\n")
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTORCH_NO_CUDA_MEMORY_CACHING", raising=False)
    monkeypatch.setattr(sanitize, "TESTS", tmp_path)
    monkeypatch.setattr(sanitize, "has_gpu", lambda: True)
    monkeypatch.chdir(tmp_path)

    def run(tests, *flags, hung_at=0):
        def clock():
            return hung_at if (tmp_path / "hung").exists() else 0

        (tmp_path / "test_some.py").write_text(PREAMBLE + textwrap.dedent(tests))
        status = sanitize.main(["--lanes=2", f"--logs={tmp_path}", *flags], clock)
        remaining = tmp_path / "remaining.txt"
        names = [line.split("::")[1] for line in remaining.read_text().splitlines()] if remaining.exists() else None
        return status, capsys.readouterr().out, names

    return run


@pytest.mark.parametrize(
    ("status", "log", "end", "verdicts"),
    [
        (0, CLEAN, ENDED, [Verdict.PASSED, Verdict.NO_TURN]),
        (1, "========= ERROR SUMMARY: 10 errors\n", ENDED, [Verdict.SUSPECT, Verdict.SUSPECT]),
        (None, "========= Invalid __global__ read of size 4 bytes\n", [], [Verdict.SUSPECT, Verdict.SUSPECT]),
        (0, "", ENDED, [Verdict.UNCONFIRMED, Verdict.NO_TURN]),
        (0, CLEAN, [], [Verdict.UNCONFIRMED, Verdict.FAILED]),
        (11, CLEAN, ENDED, [Verdict.UNCONFIRMED, Verdict.NO_TURN]),
        (None, "", [], [Verdict.UNCONFIRMED, Verdict.NO_TURN]),
    ],
    ids=["clean", "bad access", "bad access, then killed", "no summary", "crash", "crash at exit", "killed"],
)
def test_a_test_passes_only_if_pytest_and_the_checker_both_say_so(status, log, end, verdicts):
    journal = [{"test": "first", "outcome": "passed"}, {"test": "second", "outcome": "started"}, *end]
    assert list(sanitize.judge(status, log, journal).values()) == verdicts


def test_each_gpu_test_runs_once_and_only_large_ones_and_graphs_have_the_caching_allocator(run, tmp_path):
    tests = """
        @pytest.mark.parametrize("n", range(3))
        def test_small(gpu, n): pass
        @pytest.mark.large
        def test_large(gpu): pass
        @pytest.mark.graph
        def test_graph(gpu): pass
        def test_deselected(gpu): assert False
        def test_on_the_cpu(): assert False
    """
    status, output, remaining = run(tests, "--lanes=3", "--limit-seconds=inf", "-k", "not deselected")
    assert (status, remaining) == (0, [])
    assert "Of 5 tests, 5 passed." in output
    expected = ["test_graph False", "test_large False", *(f"test_small[{n}] True" for n in range(3))]
    assert sorted((tmp_path / "ran").read_text().splitlines()) == expected


def test_a_run_that_is_out_of_time_keeps_what_passed_and_the_next_does_the_rest(run, tmp_path):
    tests = """
        def test_quick(gpu): pass
        def test_slow(gpu): hang_once()
        def test_last(gpu): pass
    """
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a shell's background job
    try:
        status, output, remaining = run(tests, "--limit-seconds=100", "--grace-seconds=10", hung_at=90)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (status, remaining) == (1, ["test_slow", "test_last"])
    assert "Of 3 tests, 1 passed, 2 did not get their turn." in output

    status, output, remaining = run(tests, f"--only={tmp_path / 'remaining.txt'}")
    assert (status, remaining) == (0, [])
    assert "Of 2 tests, 2 passed." in output


def test_a_lane_that_will_not_stop_is_killed_and_its_tests_remain(run):
    tests = """
        def test_quick(gpu): pass
        def test_stuck(gpu):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            hang_once()
    """
    status, output, remaining = run(tests, "--limit-seconds=100", hung_at=100)
    assert (status, remaining) == (1, ["test_quick", "test_stuck"])
    assert "1 ran in a process that crashed or was killed, 1 did not get their turn." in output


def test_failures_are_named_and_remain_and_are_logged_before_a_crash(run, tmp_path):
    tests = """
        @pytest.fixture
        def messy():
            yield
            raise OSError
        def test_passes(gpu): pass
        def test_skips(gpu): pytest.skip()
        def test_fails_to_tear_down(gpu, messy): pass
        @pytest.mark.large
        def test_fails(gpu): raise ValueError(6 * 7)
        @pytest.mark.large
        def test_crashes(gpu): os._exit(0)
    """
    status, output, remaining = run(tests)
    assert (status, remaining) == (1, ["test_fails_to_tear_down", "test_fails", "test_crashes"])
    assert "FAILED test_some.py::test_crashes\nOf 5 tests, 1 passed, 1 skipped, 3 failed." in output
    assert "ValueError: 42" in (tmp_path / "lane-0.log").read_text()


def test_a_file_that_does_not_import_leaves_no_list_that_lacks_its_tests(run, tmp_path):
    (tmp_path / "test_broken.py").write_text("raise ImportError")
    status, output, remaining = run("def test_fine(gpu): pass")
    assert (status, remaining) == (1, None)
    assert "No test was collected" in output


@pytest.mark.parametrize(("name", "message"), [("empty", "none remain"), ("missing", "cannot read the list")])
def test_a_list_without_tests_starts_nothing(run, tmp_path, capsys, name, message):
    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit, match="2"):
        run("def test_fine(gpu): pass", f"--only={tmp_path / name}")
    assert message in capsys.readouterr().err


def test_a_listed_test_that_does_not_exist_is_an_error(run, tmp_path):
    (tmp_path / "list").write_text("test_some.py::test_fine\ntest_some.py::test_renamed\n")
    status, output, _ = run("def test_fine(gpu): pass", f"--only={tmp_path / 'list'}")
    assert status == 1
    assert "--only lists test_some.py::test_renamed" in output
