"""States that differ from rank to rank, and other processes that use the same keeper."""

import json

import pytest
from harness import flexor

from .stored import listed

SCRIPT = """
import json, subprocess, sys, flexor, torch
from torch import nn

early = flexor.Checkpointer("early")
rank, results = flexor.init().rank, {}

class Wrapper:
    def __init__(self, module):
        self.state_dict = module.state_dict
        self.load_state_dict = module.load_state_dict

def stage(seed, layer=f"layer{rank}", rate=0.1):
    torch.manual_seed(seed + rank)
    module = nn.ModuleDict({layer: nn.Linear(256, 256)})
    optimizer = torch.optim.Adam(module.parameters(), rate)
    module[layer](torch.rand(256)).sum().backward()
    optimizer.step()
    return module, optimizer

def case(name, state, store=None, **options):
    saved, loaded = stage(0, **options), stage(9, **options)
    try:
        store = store or flexor.Checkpointer(name.replace(" ", "-"))
        store.save(1, state(*saved))
        store.load(state(*loaded))
        contents = ([it[0].state_dict(), it[1].state_dict()["state"]] for it in (saved, loaded))
        torch.testing.assert_close(*contents)
        assert loaded[1].param_groups[0]["lr"] == saved[1].param_groups[0]["lr"]
        results[name] = "same"
    except flexor.CheckpointError as error:
        results[name] = str(error)

plain = lambda module, optimizer: {"model": module, "optimizer": optimizer}
case("modules", plain)
case("state dicts", lambda module, optimizer: plain(module.state_dict(), optimizer))
case("objects", lambda module, optimizer: plain(Wrapper(module), optimizer))
case("own rates", lambda *both: {"own": flexor.PerRank(plain(*both))}, rate=0.1 + rank)
case("shared rates", plain, rate=0.1 + rank)
case("shared names", plain, layer="layer", rate=1e-4)
case("early", plain, store=early)

store, state = flexor.Checkpointer("evaluated", keep=1), {"x": torch.ones(1 << 16)}
store.save(1, state)
store.flush()
evaluation = "import flexor; assert flexor.Checkpointer('evaluated').load({}) == 1"
assert rank == 0 or subprocess.run([sys.executable, "-c", evaluation]).returncode == 0
store.save(2, state, persist=True)
store.wait()
json.dump(results, open(f"{rank}.json", "w"))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "script.py").write_text(SCRIPT)
    result = flexor("run", "--nproc-per-node=2", "script.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        *(
            (case, "same")
            for case in ("modules", "state dicts", "objects", "own rates", "shared rates", "shared names")
        ),
        ("early", "this Checkpointer is older than the process group"),
    ],
)
def test_each_stage_of_a_pipeline_gets_its_own_state_back_or_the_save_is_refused(folder, case, outcome):
    for rank in range(2):
        assert json.loads((folder / f"{rank}.json").read_text())[case].startswith(outcome)


def test_an_evaluation_that_a_worker_starts_does_not_disturb_the_job(folder):
    assert [(entry["step"], entry["parts"]) for entry in listed(folder / "evaluated")] == [(2, 2)]
    assert flexor("checkpoint", "verify", folder / "evaluated").returncode == 0
