"""A warm start cannot be told from a cold one, and where it could, the worker starts cold."""

import re
import sys
import textwrap

import pytest
from harness import flexor, manifest, wait_for
from harness.libraries import RESTART, SAY, lines


@pytest.mark.parametrize("form", [["app/main.py"], ["-m", "app.main"], ["app"]])
def test_the_script_sees_the_same_interpreter_warm_and_cold(script, trail, library, form):
    source = (
        SAY
        + """
import atexit, signal, threading, traceback
import lib
main = sys.modules["__main__"]
say(lib.IMPORTED_BY != os.getpid())
say(sys.argv, sys.orig_argv[1:], [entry for entry in sys.path if "/flexor-" not in entry], os.getcwd(),
    __name__, __file__, __package__, type(__loader__).__name__, [frame.name for frame in traceback.extract_stack()],
    sorted(name for name in os.environ), threading.active_count(), open("/proc/self/comm").read(),
    [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
    os.getsid(0) == os.getpid(), sys.stdout.write_through)
atexit.register(say, "atexit")
"""
    )
    script(source, "app/main.py")
    script(source, "app/__main__.py")
    env = library("lib")
    warm, cold = (
        lines(flexor("run", *flag, *form, "-x", env=env, cwd=trail.folder)) for flag in ([], ["--no-standby"])
    )
    assert (warm[0], cold[0]) == ([True], [False])
    assert warm[1:] == cold[1:] and warm[-1] == ["atexit"]


def test_ranks_draw_different_random_numbers_and_use_their_own_threads(script, library):
    worker = script(
        SAY
        + """
import random
import numpy.random, torch, lib
warm = lib.IMPORTED_BY != os.getpid()
products = [float((ones @ ones).sum()) for ones in (torch.ones(512, 512), numpy.ones((512, 512)))]
say(warm, random.random(), numpy.random.rand(), torch.rand(()).item(), *products)
"""
    )
    first, second = lines(flexor("run", "--nproc-per-node=2", worker, env={**library("lib"), "OMP_NUM_THREADS": "2"}))
    assert first[0] and second[0]
    assert all(ours != theirs for ours, theirs in zip(first[1:4], second[1:4], strict=True))
    assert first[4:] == second[4:] == [512.0**3] * 2


def test_a_constant_that_the_script_sets_before_importing_torch_takes_effect_warm(script, library):
    script("import os\nos.environ['OMP_NUM_THREADS'] = '1'", "settings.py")
    worker = script(SAY + "import settings, torch, lib\nsay(lib.IMPORTED_BY != os.getpid(), torch.get_num_threads())")
    assert lines(flexor("run", worker, env={**library("lib"), "OMP_NUM_THREADS": "2"})) == [[True, 1]]


def test_an_import_in_a_function_and_its_computed_setting_are_learned(script, library):
    env = library("lib", "SEEN = os.environ.get('SETTING')")
    worker = script(
        SAY
        + """
def main():
    os.environ["SETTING"] = str(6 * 7)
    import lib
    say(lib.IMPORTED_BY != os.getpid(), lib.SEEN)
main()
"""
        + RESTART
    )
    assert lines(flexor("run", "--max-restarts=1", worker, env=env)) == [[False, "42"], [True, "42"]]


def test_a_setting_that_changes_between_rounds_always_takes_effect(script, library):
    env = library("lib", "SEEN = os.environ.get('SETTING')")
    worker = script(
        SAY
        + """
def configure():
    os.environ["SETTING"] = os.environ["TORCHELASTIC_RESTART_COUNT"]
configure()
import lib
say(lib.SEEN)
"""
        + RESTART
    )
    result = flexor("run", "--max-restarts=3", worker, env=env)
    assert lines(result) == [["0"], ["1"], ["2"], ["3"]]
    assert re.search("stay cold.*lib reads SETTING, which the script sets", result.stderr)


def test_a_mismatch_found_after_the_group_has_formed_restarts_the_round_for_free(script, library):
    env = library("lib", "SEEN = os.environ.get('SETTING')")
    worker = script(
        SAY
        + """
import torch.distributed as dist
dist.init_process_group("gloo")
os.environ["SETTING"] = os.environ["TORCHELASTIC_RESTART_COUNT"]
import lib
if dist.get_rank() == 0:
    say(lib.SEEN, os.environ["FLEXOR_ROUND"])
"""
        + textwrap.indent(RESTART, "    ")
        + "dist.barrier()"
    )
    assert lines(flexor("run", "--nproc-per-node=2", "--max-restarts=1", worker, env=env)) == [["0", "1"], ["1", "3"]]


def test_a_mismatch_that_one_pod_has_found_costs_the_others_no_round(local, script, library):
    variables = [{"name": name, "value": value} for name, value in library("lib", "os.environ.get('SETTING')").items()]
    worker = script("""
        import os, sys, time
        number = int(os.environ["FLEXOR_ROUND"])
        os.environ["SETTING"] = str(number == 1)
        if number == 2 and os.environ["RANK"] != "0":
            time.sleep(600)
        import lib
        if number == 1:
            for marker in "first_1", "last_1":
                while open(__import__(marker).LOG).read().count("ahead") < 3:
                    time.sleep(0.02)
            sys.exit(1)
    """)
    job = local(manifest([sys.executable, worker], replicas=3, env=variables))
    assert job.code() == 0 and job.log.count("needs a colder start") == 1, "rank 0 alone comes to the import"


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("RANK = os.environ.get('RANK')", "reads RANK"),
        (
            "import threading, time\nthreading.Thread(target=time.sleep, args=[60], daemon=True).start()",
            "starts a thread",
        ),
        ("import mine", "the script's own module mine"),
        ("import logging\nlogging.basicConfig()", "configures logging"),
        ("import random\nrandom.seed(0)", "the random generator of random"),
        ("import subprocess\nsubprocess.Popen(['sleep', '1'])", "starts a process"),
        ("if 'FLEXOR_ROUND' not in list(os.environ):\n    os.abort()", "SIGABRT"),
    ],
)
def test_a_package_that_cannot_be_imported_ahead_is_left_to_the_workers_alone(script, library, trail, source, why):
    library("good")
    script("", "mine.py")
    env = library("bad", f"open(os.path.dirname(__file__) + '/../../attempts', 'a').write('.')\n{source}")
    body = "import bad, good\nsay(bad.IMPORTED_BY != os.getpid(), good.IMPORTED_BY != os.getpid())"
    result = flexor("run", "--max-restarts=1", script(SAY + body + RESTART), env=env)
    assert lines(result)[-1] == [False, True]
    assert re.search(f"stay cold, which adds about [0-9.]+ s to each restart: bad .*{why}", result.stderr)
    assert (trail.folder / "attempts").read_text() == "...", "one attempt ahead, and one import in each round"


def test_a_bad_import_among_many_small_ones_makes_no_other_cold(script, library):
    library("crash", "if open('/proc/self/comm').read() == 'flexor-standby\\n':\n    os.abort()")
    library("ranked", "RANK = os.environ.get('RANK')")
    names = [f"lib{number}" for number in range(60)]
    env = [library(name) for name in names][-1]
    names.insert(50, "ranked")
    names.insert(5, "crash")
    body = f"say([name for name in {names} if __import__(name).IMPORTED_BY == os.getpid()])"
    assert lines(flexor("run", "--max-restarts=1", script(SAY + body + RESTART), env=env))[1] == [["crash", "ranked"]]


def test_what_a_rejected_package_imports_is_warm_all_the_same(script, library):
    library("inner")
    env = library("bad", "import inner\nRANK = os.environ.get('RANK')")
    body = "import bad\nsay(bad.RANK, bad.inner.IMPORTED_BY != os.getpid())"
    assert lines(flexor("run", "--max-restarts=1", script(SAY + body + RESTART), env=env))[-1] == ["0", True]


def test_w1_a_restart_does_not_wait_for_an_import_that_the_standby_is_making(script, library):
    stuck = """
import time
if open("/proc/self/comm").read() == "flexor-standby\\n":
    open("stuck", "w").close()
    time.sleep(600)
"""
    library("first")
    body = """
import first, time
say(first.IMPORTED_BY != os.getpid())
import slow
while not os.path.exists("stuck"):
    time.sleep(0.02)
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] < "2")
"""
    worker = script(SAY + body)
    result = flexor("run", "--max-restarts=2", worker, env=library("slow", stuck), cwd=worker.parent)
    assert lines(result) == [[True]] * 3


def test_a_copy_that_the_script_puts_on_its_path_wins_over_the_installed_one(script, library, trail):
    script("WHICH = 'vendored'", "vendor/lib.py")
    worker = script(SAY + "sys.path.insert(0, 'vendor')\nimport lib\nsay(lib.WHICH)")
    assert lines(flexor("run", worker, env=library("lib", "WHICH = 'installed'"), cwd=trail.folder)) == [["vendored"]]


def test_w1_a_package_that_pip_has_put_in_a_target_folder_is_warm_and_ones_own_beside_it_is_not(script, trail):
    for name in ("lib/__init__.py", "single.py", "own.py"):
        script("import os\nIMPORTED_BY = os.getpid()", f"extra/{name}")
    script("lib/__init__.py,,\nsingle.py,,\n../../bin/lib,,\n", "extra/lib-1.dist-info/RECORD")
    worker = script(
        "import lib, single, own\n" + SAY + "say(*(it.IMPORTED_BY != os.getpid() for it in (lib, single, own)))"
    )
    assert lines(flexor("run", worker, env={"PYTHONPATH": str(trail.folder / "extra")})) == [[True, True, False]]


def test_the_users_own_code_is_read_anew_in_each_round(script, library):
    script("VERSION = 'old'", "mine.py")
    edit = "open(mine.__file__, 'w').write('VERSION = \"edited\"')\n"
    worker = script(SAY + "import lib, mine\nsay(mine.VERSION, lib.IMPORTED_BY != os.getpid())\n" + edit + RESTART)
    assert lines(flexor("run", "--max-restarts=1", worker, env=library("lib"))) == [["old", True], ["edited", True]]


def test_the_users_sitecustomize_still_runs(script, trail):
    script("import builtins\nbuiltins.CUSTOM = True", "custom/sitecustomize.py")
    assert lines(flexor("run", script(SAY + "say(CUSTOM)"), env={"PYTHONPATH": str(trail.folder / "custom")})) == [
        [True]
    ]


@pytest.mark.parametrize("launcher", [["torchrun"], [sys.executable, "-m", "torch.distributed.run"]])
def test_w8_the_users_sitecustomize_runs_below_a_pods_launcher(local, script, trail, launcher):
    script("import builtins\nbuiltins.CUSTOM = True", "custom/sitecustomize.py")
    variables = [{"name": "PYTHONPATH", "value": str(trail.folder / "custom")}]
    job = local(manifest([*launcher, script("print('custom is', CUSTOM)")], env=variables))
    assert job.code() == 0 and "custom is True" in job.log


def test_a_joining_node_imports_what_its_peers_learned_before_it_interrupts_them(
    node, script, library, trail, monkeypatch
):
    monkeypatch.setenv(*library("lib").popitem())
    worker = script("""
        import os, time
        def main():
            import lib
            print(f"size {os.environ['WORLD_SIZE']} warm {lib.IMPORTED_BY != os.getpid()}")
            time.sleep(100)
        main()
    """)
    arguments = ["--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", worker]
    monkeypatch.setenv("FLEXOR_LOG", "debug")
    first = node("a", *arguments)
    wait_for(lambda: "the standby has imported lib" in first.log, "the standby to learn of it")

    second = node("b", *arguments)
    wait_for(lambda: "size 2" in first.log and "size 2" in second.log, "the job to grow")
    assert "size 1 warm False" in first.log and "size 2 warm True" in second.log


def test_a_python_that_does_not_load_the_shim_runs_the_script_only_as_a_worker(script):
    wrapper = script(f'#!/bin/sh\nPYTHONPATH= exec {sys.executable} "$@"', "bin/python")
    wrapper.chmod(0o755)
    result = flexor("run", script(SAY + "say(os.environ.get('RANK'))"), env={"PYTHON_EXEC": str(wrapper)})
    assert lines(result) == [["0"]] and "will start cold" in result.stderr


def test_a_standby_that_breaks_does_not_go_on_to_run_the_script(script, trail):
    script("raise ImportError", "broken/ctypes.py")
    worker = script(SAY + "say(os.environ.get('RANK'))")
    assert lines(flexor("run", worker, env={"PYTHONPATH": str(trail.folder / "broken")})) == [["0"]]


def test_a_fork_of_the_worker_never_starts_the_script_over(script, library):
    source = """
import multiprocessing
say("worker" if os.getsid(0) == os.getpid() else None)
def child():
    os.environ["SETTING"] = "child"
    import lib
    say(lib.SEEN)
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
import lib
"""
    env = library("lib", "SEEN = os.environ.get('SETTING')")
    result = flexor("run", "--max-restarts=1", script(SAY + source + RESTART), env=env)
    said = [line for [line] in lines(result)]
    assert said.count("child") == 2 and None not in said and "round 3" in result.stderr
