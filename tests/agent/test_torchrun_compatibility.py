"""`flexor run` beside the installed torchrun: the same flags, variables and log files."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from harness import flexor
from harness.processes import free_port

DUMP = """
    import json, os, sys
    import torch.distributed as dist
    dist.init_process_group("gloo")
    with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as file:
        json.dump({"argv": sys.argv[2:], "env": dict(os.environ)}, file)
    dist.barrier()
"""


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ, timeout=180)


@pytest.mark.parametrize("extra", [[], ["--virtual-local-rank"]])
def test_workers_get_what_torchrun_gives_them(script, trail, extra):
    flags = ["--nproc_per_node=2", "--role=trainer", "--max-restarts=5", "--rdzv-id=run7", *extra]
    arguments = ["--nnodes", "a b", "--rank=${local_rank}"]
    flags.append(f"--master-port={free_port()}")
    torchrun(*flags, script(DUMP), trail.folder / "theirs", *arguments)
    result = flexor("run", *flags, script(DUMP), trail.folder / "ours", *arguments)
    assert result.returncode == 0, result.stderr

    for rank in range(2):
        theirs, ours = (json.loads((trail.folder / f"{who}-{rank}.json").read_text()) for who in ("theirs", "ours"))
        assert ours["argv"] == theirs["argv"]
        assert ours["env"].pop("TORCHELASTIC_ERROR_FILE").endswith(f"attempt_0/{rank}/error.json")
        del theirs["env"]["TORCHELASTIC_ERROR_FILE"]
        assert {name: ours["env"].get(name) for name in theirs["env"]} == theirs["env"]


def test_every_flag_of_the_installed_torchrun_is_known_in_both_spellings():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        for flag in action.option_strings:
            value = [] if action.nargs == 0 else [action.choices[0] if action.choices else "1"]
            value = ["SIGUSR1"] if action.dest == "signals_to_handle" else value
            assert flexor("run", flag, *value, "--help").returncode == 0, flag


def test_flags_may_come_from_pet_variables_and_those_without_effect_say_so(script):
    worker = script("import os; print(os.environ['WORLD_SIZE'])", "package/worker.py")
    env = {"PET_NPROC_PER_NODE": "2", "PET_MODULE": "1", "PET_NO_PYTHON": "0"}
    result = flexor("run", "--monitor-interval=1", "--numa-affinity", "package.worker", env=env, cwd=worker.parents[1])
    assert (result.returncode, result.stdout.replace("\n", "")) == (0, "22")
    assert "--monitor-interval has no effect" in result.stderr and "--numa-affinity has no effect" in result.stderr


def test_logs_are_laid_out_as_torchrun_lays_them_out(script, trail):
    worker = script("""
        import os, sys, time
        print("apple", os.environ["RANK"])
        print("pear", os.environ["RANK"])
        print("plum", os.environ["RANK"], file=sys.stderr)
        time.sleep(1)  # torchrun follows its files by polling.
    """)
    flags = ["--standalone", "--nproc-per-node=3", "-t", "0:1,2:3", "-r", "1:3", "--local-ranks-filter=0,1"]
    flags += ["--duplicate-stdout-filters=apple"]

    def outcome(launch, folder):
        console = launch(*flags, f"--log-dir={folder}", worker)
        [root] = folder.iterdir()
        files = {str(path.relative_to(root)): path.read_text() for path in root.rglob("std*.log")}
        duplicates = (root / "attempt_0" / "filtered_stdout.log").read_text()
        return files, console.stdout, re.findall("plum .", console.stderr), "[default0]:apple 0" in duplicates

    ours = outcome(lambda *arguments: flexor("run", *arguments), trail.folder / "ours")
    assert ours == outcome(torchrun, trail.folder / "theirs")
    assert ours[1] == "[default0]:apple 0\n[default0]:pear 0\n"


def test_the_prefix_of_teed_lines_follows_the_flag_and_else_the_variable(script):
    worker = script("print('apple')")
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "$role_name>"}
    assert flexor("run", "--tee=1", worker, env=env).stdout == "default>apple\n"
    flag = "--log-line-prefix-template=${hostname}:${rank}: "
    assert flexor("run", "--tee=1", flag, worker, env=env).stdout == f"{socket.gethostname()}:0: apple\n"


@pytest.mark.parametrize("env", [{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, {"FLEXOR_STANDBY": "0"}])
def test_rank_zero_hosts_the_store_when_the_agent_does_not(script, trail, env):
    result = flexor("run", "--nproc-per-node=2", script(DUMP), trail.folder / "ours", env=env)
    assert result.returncode == 0, result.stderr
    assert json.loads((trail.folder / "ours-0.json").read_text())["env"]["TORCHELASTIC_USE_AGENT_STORE"] == "False"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--nnodes=3:2", "x.py"], "MIN <= MAX"),
        (["--nproc-per-node=0", "x.py"], "must be 1 to 1024"),
        (["--nproc-per-node=many", "x.py"], "give --nproc-per-node a number"),
        (["--nnodes=2", "--node-rank=2", "x.py"], "ranks count from 0"),
        (["--nnodes=3", "--node-unit=2", "x.py"], "multiple of --node-unit"),
        (["--rdzv-backend=etcd", "x.py"], "--rdzv-backend=c10d"),
        (["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:http", "x.py"], "HOST:PORT"),
        (["--rdzv-conf=join_timeout=-1", "x.py"], "must be a number"),
        (["--print-completion=zsh"], "flexor completions zsh"),
        (["--tee=4", "x.py"], "3 (both)"),
        (["--no-python", "-m", "x"], "exclude each other"),
        (["--no-python", "./absent"], "cannot run `./absent`"),
        (["absent.py"], "can't open file"),
    ],
)
def test_bad_input_is_refused_with_advice(arguments, advice, tmp_path):
    result = flexor("run", *arguments, cwd=tmp_path)
    assert result.returncode != 0 and advice in result.stderr, result.stderr
