"""The rules for imports between the parts of the Python package."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import flexor
import pytest

ROOT = Path(flexor.__file__).parent
#: They build on the runtime. Nothing else in the package may build on them.
ADAPTERS = {"loop", "trainer"}
GROUP_MAKERS = {"init_process_group", "new_group", "new_subgroups", "init_device_mesh", "destroy_process_group"}


def modules():
    """Each file's module name and syntax tree. A package is `<name>.__init__`."""
    for path in sorted(ROOT.rglob("*.py")):
        yield ".".join(path.relative_to(ROOT.parent).with_suffix("").parts), ast.parse(path.read_text())


def part_of(name):
    return name.split(".")[1]


def used_from_other_parts(module, tree):
    """The full names of what it imports from Flexor's other parts, and of the attributes that it reads on those."""
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [(each.asname or each.name, each.name) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            imported += [(each.asname or each.name, f"{source}.{each.name}") for each in node.names]
    names = {name for _, name in imported}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            names |= {f"{name}.{node.attr}" for alias, name in imported if alias == owner}
    return {name for name in names if name.startswith("flexor.") and part_of(name) != part_of(module)}


def is_private(name):
    return any(word.startswith("_") and not word.endswith("__") for word in name.split("."))


def test_no_part_uses_the_private_names_of_another():
    uses = [(module, name) for module, tree in modules() for name in used_from_other_parts(module, tree)]
    assert uses
    assert [(module, name) for module, name in uses if is_private(name)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from ..loop._step import Step",
        "from ..loop import _step",
        "from .. import _script",
        "import flexor.loop._step",
        "def late():\n    from flexor.runtime.group import _join",
        "from ..runtime import group as groups\ngroups._join()",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert any(map(is_private, used_from_other_parts("flexor.trainer._elastic", ast.parse(source))))


def test_nothing_builds_on_an_adapter():
    inner = [(module, tree) for module, tree in modules() if module != "flexor.__init__"]
    uses = [(module, name) for module, tree in inner for name in used_from_other_parts(module, tree)]
    assert [(module, name) for module, name in uses if part_of(name) in ADAPTERS] == []


def test_one_module_makes_all_process_groups():
    def makes_groups(tree):
        calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return any(call.rpartition(".")[2] in GROUP_MAKERS for call in calls)

    assert [module for module, tree in modules() if makes_groups(tree)] == ["flexor.runtime.group"]


def test_the_package_and_its_shards_are_imported_without_pytorch():
    script = """
import sys, flexor
assert [name for name in sys.modules if name.startswith("flexor.")] == []
flexor.Shards
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
