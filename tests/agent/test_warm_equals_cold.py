"""Code that runs before an import has the effect that it has in a cold start, in the first round and after a fault."""

import textwrap

import pytest
from harness import flexor
from harness.libraries import RESTART, SAY, lines

BASE = """
LIMIT = 1
OPTIONS = {"mode": "stock"}
PLUGINS = []
_level = 0

def greet():
    return "stock"

def configure(level):
    global _level
    _level = level

def level():
    return _level

class Model:
    def forward(self):
        return "stock"
"""

#: What runs before `import lib`, and what `lib` then does to make its `SEEN`.
CASES = {
    "a function is patched": ("base.greet = lambda: 'patched'", "from base import greet\nSEEN = greet()"),
    "mock.patch is in force": (
        "from unittest import mock\nmock.patch('base.LIMIT', 2).start()",
        "import base\nSEEN = base.LIMIT",
    ),
    "a method is patched": (
        "base.Model.forward = lambda self: 'patched'",
        "import base\nSEEN = base.Model().forward()",
    ),
    "an attribute is added": ("base.extra = 1", "import base\nSEEN = hasattr(base, 'extra')"),
    "a dict is changed": ("base.OPTIONS['mode'] = 'mine'", "import base\nSEEN = base.OPTIONS['mode']"),
    "a list grows": ("base.PLUGINS.append('mine')", "import base\nSEEN = list(base.PLUGINS)"),
    "a library is configured": ("base.configure(3)", "import base\nSEEN = base.level()"),
    "the standard library is patched": (
        "import socket\nsocket.gethostname = lambda: 'patched'",
        "import socket\nSEEN = socket.gethostname()",
    ),
    "a module is stubbed": (
        "import types\nsys.modules['optional'] = types.ModuleType('optional')",
        "try:\n    import optional\n    SEEN = True\nexcept ImportError:\n    SEEN = False",
    ),
    "its source is patched": (
        "open('site-packages/lib/__init__.py', 'a').write('\\nSEEN += 1')",
        "SEEN = 0",
    ),
    "a file that it reads is written": (
        "open('config', 'w').write(os.environ['TORCHELASTIC_RESTART_COUNT'])",
        "SEEN = open('config').read()",
    ),
    "the folder is changed": ("os.chdir('site-packages')", "SEEN = os.path.basename(os.getcwd())"),
    "random is seeded": ("import random\nrandom.seed(1)", "import random\nSEEN = random.random()"),
    "the environment is copied": ("pass", "COPY = dict(os.environ)\nSEEN = COPY.get('RANK')"),
    "a package is only looked for": (
        "import importlib.util\nimportlib.util.find_spec('patcher')",
        "import base\nSEEN = base.Model().forward()",
    ),
    "an import hook is added": (
        """
from importlib.machinery import PathFinder
class Hook:
    def find_spec(name, path, target=None):
        if name == "lib":
            spec = PathFinder.find_spec(name)
            spec.loader_state = "hooked"
            return spec
sys.meta_path.insert(0, Hook)
""",
        "SEEN = __spec__.loader_state",
    ),
}


def warm_and_cold(worker, env, prepare=lambda: None):
    """What the script says in two rounds, with the standby and without."""
    prepare()
    warm = lines(flexor("run", "--max-restarts=1", worker, env=env, cwd=worker.parent))
    prepare()
    worker.write_text(worker.read_text().replace('"ahead" not in', '"worker" not in'))
    return warm, lines(flexor("run", "--no-standby", "--max-restarts=1", worker, env=env, cwd=worker.parent))


@pytest.mark.parametrize("case", CASES)
def test_w4_what_runs_before_an_import_takes_effect_in_every_round(script, library, case):
    before, source = CASES[case]
    library("patcher", "import base\nbase.Model.forward = lambda self: 'patched'")
    env = library("base", BASE)
    if case == "its source is patched":  # A start that is given up runs these lines once more, as any restart does.
        before = f"if open('site-packages/lib/__init__.py').read().count('+=') < int(RESTARTS) + 1:\n    {before}"
    prologue = SAY + "import base\nRESTARTS = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
    worker = script(f"{prologue}{before}\nimport lib\nsay(lib.SEEN)\n{RESTART}")
    warm, cold = warm_and_cold(worker, env, prepare=lambda: library("lib", source))
    assert warm == cold and len(cold) == 2


def test_w4_a_package_that_the_script_installs_first_is_the_one_that_it_gets_and_is_installed_once(script, library):
    install = "open('site-packages/lib/__init__.py', 'a').write('VERSION += 1\\n')\n"
    worker = script(f"{SAY}{install}import lib\nsay(lib.VERSION)")
    assert lines(flexor("run", worker, env=library("lib", "VERSION = 1\n"), cwd=worker.parent)) == [[2]]


def test_w4_a_package_that_is_upgraded_between_rounds_is_read_anew(script, library):
    upgrade = "open(lib.__file__, 'w').write('VERSION = 2')"
    worker = script(f"{SAY}import lib\nsay(lib.VERSION)\n{upgrade}\n{RESTART}")
    assert lines(flexor("run", "--max-restarts=2", worker, env=library("lib", "VERSION = 1"))) == [[1], [2], [2]]


def test_w4_a_library_of_ones_own_that_must_come_first_does_and_the_rest_is_warm(script, library):
    script("import sys\nif 'lib' in sys.modules:\n    raise ImportError('import mine first')", "mine.py")
    worker = script(f"{SAY}import mine, lib\nsay(lib.IMPORTED_BY != os.getpid())\n{RESTART}")
    assert lines(flexor("run", "--max-restarts=1", worker, env=library("lib"))) == [[False], [True]]


def test_a_module_that_puts_another_in_its_place_is_the_same_warm_as_cold(script, library):
    env = library("lib", "import sys, types\nsys.modules[__name__] = types.ModuleType(__name__)")
    worker = script(f"{SAY}import lib\nsay(repr(vars(lib)))\n{RESTART}")
    warm, cold = warm_and_cold(worker, env)
    assert warm == cold and len(cold) == 2


def test_an_edit_that_puts_a_patch_into_the_prologue_takes_effect(script, library):
    library("base", BASE)
    script("", "mine.py")
    edit = "open(mine.__file__, 'w').write('import base\\nbase.LIMIT = 2')"
    worker = script(f"{SAY}import base, mine, lib\nsay(lib.SEEN)\n{edit}\n{RESTART}")
    env = library("lib", "import base\nSEEN = base.LIMIT")
    assert lines(flexor("run", "--max-restarts=1", worker, env=env)) == [[1], [2]]


def test_what_an_import_does_to_the_process_happens_when_the_script_makes_it(script, library):
    library("base", BASE)
    script("", "site-packages/base/extra.py")
    source = """
import base.extra
base.greet = lambda: "lib"
base.LIMIT = 2
os.environ["FROM_LIB"] = "1"
print('["loading"]')
"""
    body = """
import base
from base import greet
before = ["lib" in sys.modules, "extra" in base.__dict__, os.environ.get("FROM_LIB"), base.LIMIT]
import lib
say(lib.IMPORTED_BY != os.getpid())
say(before, greet(), base.greet(), base.extra.__name__, os.environ["FROM_LIB"], base.LIMIT)
"""
    said = lines(flexor("run", script(SAY + body), env=library("lib", source)))
    assert said == [["loading"], [True], [[False, False, None, 1], "stock", "lib", "base.extra", "1", 2]]


def test_a_packages_handler_of_exceptions_is_called(script, library):
    source = "import sys\nbefore = sys.excepthook\nsys.excepthook = lambda *error: (print('reported'), before(*error))"
    result = flexor("run", script("import lib\nraise ValueError"), env=library("lib", source))
    assert result.stdout == "reported\n" and "rank 0 raised" in result.stderr


def test_a_hook_that_supplies_only_its_own_modules_or_a_new_folder_costs_no_round(script, library):
    library("other", "FOLDER = os.getcwd()")
    body = "os.chdir('/')\nclass Hook:\n    def find_spec(*_): ...\nsys.meta_path.append(Hook)\nimport lib, other\n"
    body += "say(lib.IMPORTED_BY != os.getpid(), other.FOLDER, os.environ['FLEXOR_ROUND'])"
    said = lines(flexor("run", "--max-restarts=1", script(SAY + body + RESTART), env=library("lib")))
    assert said == [[False, "/", "1"], [True, "/", "2"]]


def test_threads_that_import_at_once_all_get_the_whole_module(script, library):
    for number in range(8):
        env = library(f"lib{number}")
    body = """
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(8) as pool:
    say(all(pool.map(lambda number: __import__(f"lib{number // 4}").IMPORTED_BY, range(32))))
"""
    assert lines(flexor("run", "--max-restarts=6", script(SAY + body + RESTART), env=env)) == [[True]] * 7


def test_asking_whether_a_package_exists_does_not_import_it(script, library):
    body = """
import importlib.util
spec = importlib.util.find_spec("lib")
say(spec.origin.endswith("lib/__init__.py"), "lib" in sys.modules)
import lib
say(lib.IMPORTED_BY != os.getpid(), lib.__spec__.origin == spec.origin)
"""
    said = lines(flexor("run", "--max-restarts=1", script(SAY + body + RESTART), env=library("lib")))
    assert said[2:] == [[True, False], [True, True]]


def test_w4_pytorchs_defaults_and_patches_reach_a_later_import(script, library):
    library("table", "import torch\nTABLE = torch.ones(1)")
    env = library("layers", "import torch\nFORWARD = torch.nn.Linear.forward")
    body = """
import torch
def forward(self, x): ...
if os.environ["TORCHELASTIC_RESTART_COUNT"] >= "1":
    torch.set_default_dtype(torch.float64)
if os.environ["TORCHELASTIC_RESTART_COUNT"] >= "2":
    torch.nn.Linear.forward = forward
import table, layers
say(str(table.TABLE.dtype), layers.FORWARD is forward)
"""
    said = lines(flexor("run", "--max-restarts=2", script(SAY + body + RESTART), env=env))
    assert said == [["torch.float32", False], ["torch.float64", False], ["torch.float64", True]]


def test_w1_w2_w3_the_usual_stack_is_warm_and_each_rank_knows_itself(script, library):
    body = """
import datasets, lightning, pandas, peft, sklearn, torch, torchmetrics
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer

ran = []
sys.addaudithook(lambda event, arguments: event == "exec" and ran.append(getattr(arguments[0], "co_filename", "")))
config = LlamaConfig(num_hidden_layers=1, hidden_size=8, intermediate_size=8, num_attention_heads=2, vocab_size=8)
with torch.device("cpu"):
    model = AutoModelForCausalLM.from_config(config)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
ids = datasets.Dataset.from_dict({"ids": [[1, 2, 3]]}).with_format("torch")[:1]["ids"]
torch.compile(lambda loss: loss * 2, backend="aot_eager")(model(ids, labels=ids).loss).backward()
ranks = [package.rank_zero_only.rank for package in (lightning.pytorch.utilities, torchmetrics.utilities.prints)]
say(int(os.environ["RANK"]), ranks, [file for file in ran if "/site-packages/" in file])
"""
    wait = "import time\nwhile os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    time.sleep(1)"
    ending = f"if os.environ['RANK'] == '0':{textwrap.indent(RESTART, '    ')}{wait}"
    result = flexor("run", "--nproc-per-node=2", "--max-restarts=1", script(SAY + body + ending), env=library("unused"))
    assert "cold" not in result.stderr, result.stderr
    assert sorted(lines(result)[-2:]) == [[0, [0, 0], []], [1, [1, 1], []]]


def test_an_import_in_a_loop_takes_none_of_the_loops_own_hooks_for_a_patch(script, library):
    env = library("lib", "import torch.distributed as dist\nGATHER = dist.ProcessGroup.gather")
    worker = script(
        SAY
        + """
import flexor, torch
flexor.init()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
steps = int(os.environ["FLEXOR_ROUND"])
for step in flexor.Loop(model, optimizer, torch.ones(2, 1), global_batch=2, micro_batch=1, steps=steps):
    import lib
    step.run(lambda model, batch: model(batch).sum())
if torch.distributed.get_rank() == 0:
    say(lib.IMPORTED_BY != os.getpid(), os.environ["FLEXOR_ROUND"])
"""
        + textwrap.indent(RESTART, "    ")
        + "torch.distributed.barrier()"
    )
    result = flexor("run", "--nproc-per-node=2", "--max-restarts=1", worker, env=env)
    assert lines(result) == [[False, "1"], [True, "2"]], result.stderr
