"""Strategies as the command line reads them."""

import codecs
import json
from pathlib import Path

import pytest
from harness import flexor, manifest

YAML = """\
# Tensor groups of two, or else none.
version: 1
mesh: {data: auto, tensor: 2}  # größer
sharding: fsdp
alternatives:
  - mesh:
      data: auto
"""
DOCUMENT = {
    "version": 1,
    "mesh": {"data": "auto", "tensor": 2},
    "sharding": "fsdp",
    "alternatives": [{"mesh": {"data": "auto"}}],
}
SAVED_AS = {
    "crlf": YAML.replace("\n", "\r\n").encode(),
    "bom": codecs.BOM_UTF8 + YAML.encode(),
    "utf-16": YAML.encode("utf-16"),
    "json": json.dumps(DOCUMENT, indent="\t").encode(),
    "json-with-a-bom-and-fractions": codecs.BOM_UTF8 + json.dumps(DOCUMENT).replace("2", "2.0").encode(),
    "several-documents": f"---\n# nothing\n---\nkind: Secret\n---\n{YAML}...\n".encode(),
    "empty-values": f"{YAML}precision:\nlayers: null\n".encode(),
}


def with_config_map(text, name="plan"):
    job = manifest(["python", "train.py"], replicas=3, spec={"strategyFrom": {"configMap": "plan"}})
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"strategy.yaml": text}}
    return f"{json.dumps(job)}\n---\n{json.dumps(config_map)}"


def inline(replicas=1, pool=None, **strategy):
    spec = {"strategy": {"version": 1, **strategy}}
    return json.dumps(manifest(["python", "train.py"], replicas=replicas, pool=pool, spec=spec))


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, way):
    (file := tmp_path / "plan").write_bytes(SAVED_AS[way])
    assert "the strategy is valid" in flexor("validate", file).stdout
    fitted = json.loads(flexor("strategy", "fit", file, "--pods=3", "--processes=2").stdout)
    assert (fitted["document"], fitted["mesh"]["data"], fitted["precision"]) == (DOCUMENT, 3, "fp32")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: 2\nmesh: [1]", "version: 2 is not supported: use 1\n"),
        ("kind: Strategy\nversion: 1", "kind: unknown field"),
        ("sharding: fsdp", "version: it is required"),
        ("version: 1\nshardng: fsdp", "shardng: unknown field: did you mean `sharding`?"),
        (inline(mesh={"pipeline": 2}, layers=12, layerSplit=[5, 6]), "spec.strategy.layerSplit: 5 + 6 = 11 layers"),
        (inline(3, mesh={"pipeline": 2}), "ranks, 3. It would fit 2 pods of 1 worker, or 4 pods of 1 worker"),
        (inline(4, {"processesPerPod": 3}, mesh={"tensor": 2}), "workers in a pod, 3, and its groups stay in one"),
        (with_config_map("version: 1\nmesh: {data: 2}"), "strategyFrom: the strategy fits no size"),
        (with_config_map("version: 1\n---\nversion: 1"), "must hold one strategy, and holds 2"),
    ],
    ids=["version", "kind", "no-version", "key", "split", "mesh", "tensor", "config-map", "two"],
)
def test_an_invalid_strategy_is_refused_with_its_field_and_its_arithmetic(text, words):
    result = flexor("validate", "-", input=text)
    assert result.returncode == 1 and words in result.stderr, result.stderr


def test_a_strategy_of_version_one_keeps_its_meaning():
    def fit(*size):
        return json.loads(flexor("strategy", "fit", Path(__file__).with_name("version-1.yaml"), *size).stdout)

    common = {"precision": "bf16", "activationCheckpointing": True, "compile": True, "kernels": ["attention", "moe"]}
    mesh = {"data": 3, "tensor": 2, "pipeline": 2, "expert": 2, "context": 2}
    wanted = {**common, "mesh": mesh, "sharding": "hsdp", "layers": 12, "layerSplit": [5, 7]}
    assert wanted.items() <= fit("--pods=6", "--processes=4").items()
    mesh = {"data": 1, "tensor": 1, "pipeline": 3, "expert": 1, "context": 1}
    assert {**common, "mesh": mesh, "sharding": "zero1", "layerSplit": [3, 4, 5]}.items() <= fit("--pods=3").items()


def test_one_size_that_fits_is_enough():
    assert flexor("validate", "-", input=inline(3, {"minReplicas": 1}, mesh={"pipeline": 2})).returncode == 0
    assert flexor("validate", "-", input=with_config_map("version: 7", name="other")).returncode == 0


def test_a_launcher_refuses_an_invalid_file_and_one_that_its_workers_cannot_fit(tmp_path):
    (file := tmp_path / "plan.yaml").write_text("version: 1\nmesh: {tensor: 2}")
    for path, words in {tmp_path / "absent": "No such file", file: "tensor 2 does not divide"}.items():
        result = flexor("run", "--nproc-per-node=3", f"--strategy={path}", "--no-python", "touch", tmp_path / "ran")
        assert result.returncode == 1 and words in result.stderr, result.stderr
    assert not (tmp_path / "ran").exists()
