"""Mistakes in typed or pasted YAML, in each kind of file. Each message has the line, the cause and the cure."""

import textwrap

import pytest
from harness import flexor

NBSP = "\u00a0"

STRATEGY = """\
version: 1
sharding: fsdp
mesh:
  tensor: 1
kernels: [attention, moe]
"""
JOB = """\
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: gpt
  labels: {team: vision}
spec:
  maxRestarts: 5
  strategy:
    version: 1
    sharding: fsdp
  replicaSpecs:
    worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: main
              image: app
              command: [python, train.py]
"""
PLAN = """\
apiVersion: elastic.iml.github.io/v1alpha1
kind: ScalePlan
metadata: {name: larger}
spec:
  ownerJob: gpt
  replicaResourceSpecs:
    worker:
      replicas: 6
"""
FILES = {"strategy": STRATEGY, "job": JOB, "plan": PLAN}


def edited(kind, old, new):
    assert FILES[kind].count(old) == 1
    return FILES[kind].replace(old, new)


def validate(text):
    return flexor("validate", "-", input=text)


def refusal(text):
    result = validate(text)
    assert result.returncode == 1, result.stdout
    return result.stderr


@pytest.mark.parametrize(
    ("kind", "old", "new", "line"),
    [
        ("strategy", "version: 1", f"version:{NBSP}1", 1),
        ("strategy", "sharding: ", f"sharding:{NBSP}", 2),
        ("strategy", "sharding: ", f"sharding{NBSP}: ", 2),
        ("strategy", "fsdp", f"fsdp{NBSP}", 2),
        ("strategy", "mesh:", f"mesh:{NBSP}", 3),
        ("strategy", "  tensor", f"{NBSP}{NBSP}tensor", 4),
        ("job", "name: gpt", f"name:{NBSP}gpt", 4),
        ("job", "team: ", f"team:{NBSP}", 5),
        ("job", "- name", f"-{NBSP}name", 17),
        ("job", "image: app", f"image: app{NBSP}# ours", 18),
        ("job", "python, ", f"python,{NBSP}", 19),
        ("plan", "replicas: ", f"replicas:{NBSP}", 8),
    ],
)
def test_a_no_break_space_in_place_of_a_space_is_named(kind, old, new, line):
    message = refusal(edited(kind, old, new))
    assert f"line {line}, " in message and "a no-break space (U+00A0)" in message and "ordinary space" in message


@pytest.mark.parametrize(("space", "name"), [("\u202f", "U+202F"), ("\u3000", "U+3000"), ("\u200b", "U+200B")])
def test_other_spaces_that_yaml_takes_for_text_are_named(space, name):
    message = refusal(edited("strategy", "sharding: ", f"sharding:{space}"))
    assert "line 2, column 10 " in message and name in message


@pytest.mark.parametrize(
    "note", [f'"a:{NBSP}b{NBSP}"', f"'{NBSP}'", f"10{NBSP}km", f"a  # größer:{NBSP}b", f"|\n      a:{NBSP}b{NBSP}"]
)
def test_a_no_break_space_in_a_text_or_a_comment_is_no_mistake(note):
    result = validate(edited("job", "  labels: {team: vision}", f"  annotations:\n    note: {note}"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("kind", "old", "new", "words"),
    [
        ("strategy", "mesh:", "sharding: none\nmesh:", "line 3 sets `sharding` a second time"),
        ("job", "      replicas: 2\n", "      replicas: 2\n      replicas: 3\n", "line 14 sets `replicas` a second"),
        ("job", "{team: vision}", "{team: vision, team: speech}", "line 5 sets `team` a second time"),
        ("plan", "replicas: 6\n", f"replicas: 6\n{PLAN}", "line 9 sets `apiVersion` a second time"),
    ],
)
def test_a_duplicate_key_is_named(kind, old, new, words):
    message = refusal(edited(kind, old, new))
    assert words in message and "remove one" in message and "---" in message and "DuplicateKeyPolicy" not in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (edited("strategy", "  tensor", "\ttensor"), "line 4 is indented with a tab: indent it with spaces"),
        (edited("strategy", "sharding: ", "sharding:"), "line 2 has no space after its colon: add one"),
        (edited("strategy", "version: ", "version:"), "line 1 has no space after its colon: add one"),
        (f"```yaml\n{JOB}```\n", "line 1 is a Markdown code fence: remove"),
    ],
    ids=["tab", "no-space", "no-space-on-the-first-line", "fence"],
)
def test_other_common_syntax_errors_are_named(text, words):
    assert words in refusal(text)


@pytest.mark.parametrize(
    ("kind", "old", "new", "words"),
    [
        ("strategy", "sharding: fsdp", "sharding:", "line 2: `sharding`"),
        ("strategy", "sharding: fsdp", "sharding:  # to do", "line 2: `sharding`"),
        ("strategy", "tensor: 1", "tensor:", "line 4: `mesh.tensor`"),
        ("job", "sharding: fsdp", "sharding:", "line 10: `spec.strategy.sharding`"),
        ("job", "maxRestarts: 5", "maxRestarts:", "line 7: `spec.maxRestarts`"),
        ("plan", "replicas: 6", "replicas:", "line 8: `spec.replicaResourceSpecs.worker.replicas`"),
    ],
)
def test_an_empty_value_is_warned_of_and_counts_as_left_out_as_on_kubernetes(kind, old, new, words):
    result = validate(edited(kind, old, new))
    assert result.returncode == 0 and result.stderr.count("\n") == 1, result.stderr
    assert f"{words} is empty, so it counts as not set: give it a value, or remove it" in result.stderr


@pytest.mark.parametrize("value", ["null", "~"])
def test_a_null_that_is_written_out_is_no_mistake(value):
    result = validate(edited("strategy", "fsdp", value))
    assert (result.returncode, result.stderr) == (0, "")


def test_an_empty_value_in_an_object_that_is_not_ours_is_passed_over():
    result = validate(f"{JOB}---\napiVersion: v1\nkind: Secret\ndata:\n")
    assert (result.returncode, result.stderr) == (0, "")


def test_an_empty_value_is_warned_of_wherever_a_strategy_is_read(tmp_path):
    text = edited("strategy", "sharding: fsdp", "sharding:")
    (file := tmp_path / "plan.yaml").write_text(text)
    for arguments in (["strategy", "fit", file], ["run", f"--strategy={file}", "--no-python", "true"]):
        result = flexor(*arguments)
        assert result.returncode == 0 and result.stderr.count("plan.yaml, line 2: `sharding` is empty") == 1

    job = edited("job", "strategy:\n    version: 1\n    sharding: fsdp", "strategyFrom: {configMap: plan}")
    config_map = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: plan}\ndata:\n  strategy.yaml: |\n"
    result = validate(f"{job}---\n{config_map}{textwrap.indent(text, '    ')}")
    assert "strategy.yaml of ConfigMap plan, line 2: `sharding` is empty" in result.stderr


@pytest.mark.parametrize(
    ("kind", "old", "new", "words"),
    [
        ("strategy", "version: 1", "version:", "line 1: version: it is required, and is empty: give it a value"),
        ("strategy", "[attention, moe]", "\n  - moe\n  -\n", "line 7: kernels[1]: it is empty: give it a value"),
        ("strategy", "fsdp", "\n  fsdp: true", 'line 2: sharding: {"fsdp":true} is not supported: use none or'),
        ("strategy", "mesh:\n  tensor: 1", "pools:\n  a:", "line 3: pools: it must be at least 1 entries"),
        ("job", "name: main", "name:", "line 17: spec.replicaSpecs.worker.template.spec.containers[0].name: it is"),
        ("job", "replicas: 2", "replica: 2", "line 13: spec.replicaSpecs.worker.replica: unknown field"),
        ("job", "replicas: 2", "replicas: 2\n      minReplicas: 3", "line 12: spec.replicaSpecs.worker: replicas is"),
        ("job", "sharding: fsdp", "mesh: {data: 3}", "line 8: spec.strategy: the strategy fits no size"),
    ],
)
def test_a_refusal_has_the_line_of_its_field(kind, old, new, words):
    assert words in refusal(edited(kind, old, new))


def test_lines_count_from_the_top_of_a_file_with_several_objects():
    wrong = edited("plan", "replicas: 6", "replicas: many")
    assert "object 2, line 31: " in refusal(f"---\n# nothing\n---\n{JOB}---\n{wrong}")
    items = "".join("  - " + textwrap.indent(text, "    ").lstrip() for text in (JOB, wrong))
    assert "object 2, line 30: " in refusal(f"apiVersion: v1\nkind: List\nitems:\n{items}")


def test_a_command_that_needs_a_strategy_names_the_line_or_that_there_is_none():
    result = flexor("strategy", "show", "-", input=edited("strategy", "fsdp", "zero2"))
    assert result.returncode == 1 and result.stderr.endswith("or hsdp (line 2)\n"), result.stderr
    assert "it holds no strategy: write one" in flexor("strategy", "show", "-", input="# nothing\n").stderr
