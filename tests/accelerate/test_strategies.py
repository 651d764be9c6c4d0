"""Strategies on 4, 3 and 2 real ranks, compared with one process."""

import os

import pytest
import torch
import yaml

from .comparing import assert_matches, distance, undivided

pytestmark = pytest.mark.timeout(1200)  # The first test waits for all three launches.

GPT, ODD, LLAMA, MIXTRAL = ({"model": kind} for kind in ("gpt", "odd", "llama", "mixtral"))
TIED = {"model": "qwen3", "config": {"tie_word_embeddings": True}}
MOE = {"model": "qwen3_moe"}
FSDP = {"sharding": "fsdp"}
RECOMPUTED = {"activation_checkpointing": True}
KERNELS = {"kernels": ["attention", "moe"]}


def case(model, **strategy):
    return {**model, "strategy": strategy}


def refused(model, message, how=None, architecture=None, **strategy):
    return {**case(model, **strategy), "run": "misuse", "how": how, "architecture": architecture}, message


STYLES = {
    2: {
        "ddp": case(ODD, data=2),
        "zero1": case(ODD, data=2, sharding="zero1"),
        "fsdp": case(ODD, data=2, **FSDP),
        "fsdp, compiled and recomputed": case(GPT, data=2, compile=True, **FSDP, **RECOMPUTED),
        "tensor, with packed heads and dropout": case(GPT, tensor=2),
        "tensor, with biases": case({"model": "qwen2"}, tensor=2),
        "tensor, with experts": case(MIXTRAL, tensor=2),
        "tensor, with a shared expert": case({"model": "qwen2_moe"}, tensor=2),
        "pipeline, uneven and with dropout": case(GPT, pipeline=2, layer_split=[1, 3]),
        "pipeline, with an auxiliary loss": case(MOE, pipeline=2, **RECOMPUTED),
        "pipeline, with a shared buffer": case({"model": "chain"}, pipeline=2),
        "expert": case(MIXTRAL, data=2, expert=2),
        "expert, without Loop": case(
            {**MOE, "run": "own_loop", "config": {"output_router_logits": False}}, data=2, expert=2
        ),
        "tensor, without Loop": case({**LLAMA, "run": "own_loop"}, tensor=2),
        "ddp, frozen without Loop": case({**LLAMA, "run": "own_loop", "freezes": True}, data=2),
    },
    3: {
        "pipeline, tied across a middle stage": case(
            {**TIED, "config": {**TIED["config"], "num_hidden_layers": 3}}, pipeline=3
        )
    },
    4: {
        "hsdp": {**case(GPT, data=4, sharding="hsdp"), "pod_size": 2},
        "fsdp and tensor": case(TIED, data=2, tensor=2, **FSDP, **RECOMPUTED),
        "data and pipeline": case(GPT, data=2, pipeline=2),
        "fsdp and pipeline": case(TIED, data=2, pipeline=2, **FSDP),
        "zero1, expert and pipeline": case(MIXTRAL, data=2, expert=2, pipeline=2, sharding="zero1"),
        "fsdp and expert": case(MOE, data=4, expert=2, **FSDP, **KERNELS),
        "fsdp, expert and tensor": case(MOE, data=2, expert=2, tensor=2, **FSDP, **KERNELS),
    },
}
THAWED = {
    "ddp": case({**ODD, "run": "thaw"}, data=2),
    "zero1": case({**ODD, "run": "thaw"}, data=2, sharding="zero1"),
    "fsdp": case({**ODD, "run": "thaw"}, data=2, **FSDP),
    "fsdp in bf16": case({**GPT, "run": "thaw"}, data=2, precision="bf16", **FSDP),
    "tensor": case({**GPT, "run": "thaw"}, tensor=2),
    "sharded pipeline": case({**GPT, "run": "thaw"}, pipeline=2, **FSDP),
    "expert": case({**MIXTRAL, "run": "thaw"}, data=2, expert=2),
}
LOWER = {
    "bf16": case(GPT, data=2, precision="bf16"),
    "bf16 in a sharded pipeline": case(LLAMA, pipeline=2, precision="bf16", **FSDP),
    "fp16": case(GPT, data=2, precision="fp16", **FSDP),
    "fp16 without Loop": case({**LLAMA, "run": "own_loop"}, data=2, precision="fp16"),
}
STARTS = {
    f"{model['model']} from meta, {name}": case({**model, "run": "start"}, **strategy)
    for model in ({**GPT, "config": {"dropout": 0}}, {**MOE, "config": {"tie_word_embeddings": True}})
    for name, strategy in {
        "ddp": {"data": 2},
        "fsdp": {"data": 2, **FSDP},
        "tensor": {"tensor": 2},
        "pipeline": {"pipeline": 2},
    }.items()
}
REFUSALS = {
    "heads": refused(
        {**GPT, "config": {"heads": 1}}, "does not divide the model's 1 attention heads: use one of 1", tensor=2
    ),
    "key-value heads": refused({**LLAMA, "config": {"num_key_value_heads": 1}}, "1 key-value heads", tensor=2),
    "features": refused(
        {**LLAMA, "config": {"intermediate_size": 9}}, "9 output features of `model.layers.0.mlp.gate_proj`", tensor=2
    ),
    "experts": refused(
        {**MOE, "config": {"num_experts": 3}}, "the 3 experts of `model.layers.0.mlp.experts`", data=2, expert=2
    ),
    "no experts": refused(LLAMA, "no experts were found", data=2, expert=2),
    "no tensor plan": refused(ODD, "nothing says how to split", tensor=2),
    "unknown style": refused(ODD, "as 'diagonal'", architecture={"tensor": {"body.3": "diagonal"}}, tensor=2),
    "wrong module": refused(GPT, "is a LayerNorm", architecture={"tensor": {"norm": "rows"}}, tensor=2),
    "no layers": refused(ODD, "nothing says where to cut", pipeline=2),
    "shared layers": refused(ODD, "`body.0` shares parameters", architecture={"layers": "body"}, pipeline=2),
    "few layers": refused({**GPT, "config": {"layers": 1}}, "has 1 layers: each stage needs one", pipeline=2),
    "split": refused(GPT, "layerSplit is 1 + 2 = 3 layers, and GPT has 4", pipeline=2, layer_split=[1, 2]),
    "batches": refused(GPT, "call `step.run(loss_of)`", pipeline=2),
    "call": refused(GPT, "only under `torch.no_grad()`", how="call", pipeline=2),
    "part": refused(GPT, "each rank would train alone", how="part", data=2),
    "exact": refused(GPT, "use a mesh of `data` alone", how="exact", pipeline=2),
    "clip": refused(GPT, "call `flexor.clip_grad_norm_`", how="clip", pipeline=2),
    "batches by rank": refused(GPT, "got different inputs", how="batches by rank", tensor=2),
    "lbfgs": refused(GPT, "LBFGS needs all gradients", how="lbfgs", data=2),
    "scaler": refused(GPT, "leave `scaler` out", how="scaler", pipeline=2),
}
ALTERNATIVES = {
    "version": 1,
    "mesh": {"data": 2, "tensor": 2},
    "sharding": "fsdp",
    "alternatives": [
        {"mesh": {"data": 3}, "sharding": "fsdp"},
        {"mesh": {"data": 1, "pipeline": 2}, "sharding": "none"},
    ],
}
#: One step each, from the checkpoint of the one before.
RELAY = [{"data": 2, "expert": 2}, {"pipeline": 2}, {"data": 2, "sharding": "zero1"}, {"tensor": 2}, {"data": 2}]


def launched(folder):
    file = folder / f"strategy-{os.getpid()}.yaml"  # Another process of pytest may be reading its own.
    file.write_text(yaml.safe_dump(ALTERNATIVES))
    resized = {**TIED, "run": "resume", "strategy_file": file, "checkpoint": folder / "resized"}
    relay = {**MOE, "config": {"tie_word_embeddings": True}, "checkpoint": folder / "relay"}
    others = {
        4: {
            "resized to 4": {**resized, "steps": 2},
            "unrepeatable": case({**MOE, "run": "unrepeatable"}, data=2, tensor=2, **FSDP),
        },
        3: {"resized to 3": {**resized, "steps": 4}},
        2: {
            "resized to 2": {**resized, "steps": 6, "strategy_file": None, "save_to": folder / "saved.yaml"},
            **{f"relay {at}": {**case(relay, **it), "steps": at + 1} for at, it in enumerate(RELAY)},
            "overflow": {
                "run": "overflow",
                "strategy": {"pipeline": 2, "precision": "fp16"},
                "checkpoint": folder / "fp16",
            },
            "graphs": case({**TIED, "run": "graphs"}, tensor=2, compile=True),
            "graphs of experts": case(
                {**MIXTRAL, "run": "graphs", "config": {"output_router_logits": False}},
                data=2,
                compile=True,
                precision="bf16",
            ),
            "whole experts": case({**MOE, "run": "expert_types"}, data=2, precision="bf16"),
            "dealt experts": case({**MOE, "run": "expert_types"}, data=2, expert=2, precision="bf16"),
            "between": {"run": "changed_between_layers"},
            "pools": {"run": "unequal_pools"},
            "batch norm": case({"model": "normed"}, data=2, precision="bf16", **FSDP),
            **{f"thawed {name}": {**it, "checkpoint": folder / f"thawed {name}"} for name, it in THAWED.items()},
            **LOWER,
            **STARTS,
            **{name: it for name, (it, _) in REFUSALS.items()},
        },
    }
    return {size: STYLES[size] | it for size, it in others.items()}


@pytest.mark.parametrize(("size", "name"), [(size, name) for size, cases in STYLES.items() for name in cases])
def test_a_strategy_trains_as_one_process_does(results, size, name):
    assert_matches(results[name], undivided(STYLES[size][name]))


@pytest.mark.parametrize(
    ("name", "parameter", "held"),
    [
        ("ddp", "body.4.weight", [259, 259]),
        ("fsdp", "body.4.weight", [133, 126]),
        ("hsdp", "head.weight", [2048] * 4),
        ("tensor, with packed heads and dropout", "blocks.0.qkv.weight", [384] * 2),
        ("expert", "model.layers.0.mlp.experts.down_proj", [768] * 2),
        ("fsdp, expert and tensor", "model.layers.0.mlp.experts.down_proj", [128] * 4),
        ("pipeline, uneven and with dropout", "blocks.1.qkv.weight", [None, 768]),
        ("pipeline, uneven and with dropout", "head.weight", [None, 4096]),
        ("pipeline, tied across a middle stage", "model.embed_tokens.weight", [592, None, 592]),
    ],
)
def test_a_rank_holds_only_its_part(results, name, parameter, held):
    assert [rank["held"].get(parameter) for rank in results[name]] == held


@pytest.mark.parametrize("name", THAWED)
def test_parameters_are_unfrozen_and_frozen_as_in_one_process_also_over_a_restart(results, name):
    assert_matches(results[f"thawed {name}"], undivided(THAWED[name]), tolerance=2e-2 if "bf16" in name else 1e-5)


def test_what_a_tensor_group_keeps_whole_stays_alike_though_its_kernels_do_not_repeat(results):
    first, *others = (rank["weights"] for rank in results["unrepeatable"])
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_zero1_keeps_the_optimizers_state_once(results):
    states = [rank["state"] for rank in results["zero1"]]
    assert all(states) and sum(states) == results["ddp"][0]["state"]


def test_a_run_goes_from_fsdp_with_tensor_to_fsdp_to_a_pipeline_as_if_undisturbed(results):
    held = [
        [rank["held"].get("model.layers.1.mlp.up_proj.weight") for rank in results[f"resized to {size}"]]
        for size in (4, 3, 2)
    ]
    assert held == [[96] * 4, [128] * 3, [None, 384]]
    for size, steps in ((4, 2), (3, 4), (2, 6)):
        assert len(results[f"resized to {size}"][0]["losses"]) == 2
        assert_matches(results[f"resized to {size}"], undivided({**TIED, "steps": steps}))


def test_the_saved_strategy_keeps_its_alternatives(results, launches):
    assert len(yaml.safe_load((launches.folder / "saved.yaml").read_text())["alternatives"]) == 2


def test_experts_and_tied_weights_resume_in_any_layout(results):
    last = results[f"relay {len(RELAY) - 1}"]
    assert len(last[0]["losses"]) == 1
    assert_matches(last, undivided({**MOE, "config": {"tie_word_embeddings": True}, "steps": len(RELAY)}))


@pytest.mark.parametrize("name", LOWER)
def test_a_lower_precision_is_close_to_fp32_and_not_the_same(results, name):
    assert_matches(results[name], undivided(LOWER[name]), tolerance=2e-2 if "bf16" in name else 5e-3)
    assert distance(results[name], undivided(LOWER[name])) > 2e-6


def test_batch_norm_is_sharded_in_bf16(results):
    assert results["batch norm"][0]["losses"] == pytest.approx(undivided({"model": "normed"})["losses"], rel=2e-2)


def test_an_overflow_on_one_stage_skips_the_step_on_all_and_the_scale_is_resumed(results):
    for rank in results["overflow"]:
        assert rank["seen"] == [(4.0, False), (4.0, True), (4.0, True)]


@pytest.mark.parametrize("name", [name for name in STARTS if "ddp" not in name])
def test_a_model_on_the_meta_device_starts_the_same_under_every_strategy(results, name):
    expected = results[f"{name.split(',')[0]}, ddp"][0]
    assert distance(results[name], expected) == 0
    assert [rank["evaluation"] for rank in results[name]] == pytest.approx([expected["evaluation"]] * 2, rel=1e-5)


@pytest.mark.parametrize("name", ["graphs", "graphs of experts"])
def test_like_layers_are_compiled_once(results, name):
    assert [rank["graphs"] for rank in results[name]] == [1, 1]


@pytest.mark.parametrize("name", ["whole experts", "dealt experts"])
def test_experts_compute_in_the_lower_precision(results, name):
    assert results[name] == [{"weights": {torch.bfloat16}, "gradients": {torch.float32}}] * 2


def test_a_pipeline_refuses_a_model_that_works_between_its_layers(results):
    assert "changes the hidden state between two layers" in results["between"][1]


def test_a_slower_pool_gets_fewer_layers(results):
    layers = [{name.split(".")[1] for name in rank["held"] if "blocks" in name} for rank in results["pools"]]
    assert layers == [set("012345"), set("67")]
    assert all(rank["is_untouched"] for rank in results["pools"])


@pytest.mark.parametrize("name", REFUSALS)
def test_what_does_not_fit_is_named_on_every_rank(results, name):
    kind = {"batches": "RuntimeError", "clip": "RuntimeError", "exact": "ValueError", "scaler": "ValueError"}.get(
        name, "StrategyError"
    )
    for rank in results[name]:
        assert rank["error"].startswith(kind) and REFUSALS[name][1] in rank["error"]
