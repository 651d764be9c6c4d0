"""`mesh.expert` divides `kernels.MoE`."""

import flexor
import pytest
from flexor import kernels
from flexor.accelerate import _experts
from flexor.accelerate._architecture import architecture_of
from flexor.strategy import Mesh

from .comparing import assert_matches, distance, undivided
from .models import build

pytestmark = pytest.mark.timeout(1200)  # The first test waits for all launches.

PLAIN = {"model": "routed"}
GPT_OSS = {"alpha": 1.702, "limit": 0.5, "up_offset": 1.0, "interleaved": True, "transposed": True}
BIASED = {"model": "routed", "config": {"form": GPT_OSS, "expert_bias": True}}
BARE = {"model": "routed", "config": {"bare": True, "score": "sigmoid", "selection_bias": True}}
FSDP = {"sharding": "fsdp"}


def case(model, **strategy):
    return {**model, "strategy": strategy}


STYLES = {
    4: {
        "fsdp and expert": case(BIASED, data=4, expert=2, **FSDP),
        "expert and tensor": case(PLAIN, data=2, expert=2, tensor=2),
    },
    2: {
        "expert": case(PLAIN, data=2, expert=2),
        "compiled and recomputed": case(PLAIN, data=2, expert=2, compile=True, activation_checkpointing=True, **FSDP),
        "layers that are nothing else": case(BARE, data=2, expert=2, activation_checkpointing=True, **FSDP),
    },
}
#: Two steps each, from the checkpoint of the one before.
RELAY = [{"data": 4, "expert": 4}, {"data": 2, "expert": 2, **FSDP}, {"data": 2}]
BF16 = case(BIASED, data=2, expert=2, precision="bf16", **FSDP)


def launched(folder):
    cases = {4: dict(STYLES[4]), 2: {**STYLES[2], "bf16": BF16}}
    for at, strategy in enumerate(RELAY):
        leg = {**case(BIASED, **strategy), "steps": 2 * at + 2, "checkpoint": folder / "relay of the layer"}
        cases[strategy["data"]][f"relay {at}"] = leg
    for name, expert in (("whole", 1), ("divided", 2)):
        cases[2][f"{name} from meta"] = case({**BIASED, "run": "start"}, data=2, expert=expert)
    return cases


@pytest.mark.parametrize(("size", "name"), [(size, name) for size, cases in STYLES.items() for name in cases])
def test_divided_experts_train_as_one_process_does(results, size, name):
    assert_matches(results[name], undivided(STYLES[size][name]))


@pytest.mark.parametrize(
    ("name", "parameter", "held"),
    [
        ("expert", "layers.0.1.down", [256] * 2),
        ("expert", "layers.0.1.router.weight", [64] * 2),
        ("expert and tensor", "layers.0.1.down", [128] * 4),
        ("relay 0", "layers.1.1.down_bias", [16] * 4),
        ("relay 1", "layers.1.1.down_bias", [32] * 2),
        ("relay 2", "layers.1.1.down_bias", [64] * 2),
    ],
)
def test_a_rank_holds_its_own_experts_and_the_whole_router(results, name, parameter, held):
    assert [rank["held"][parameter] for rank in results[name]] == held


@pytest.mark.parametrize("at", range(len(RELAY)))
def test_a_checkpoint_resumes_at_another_size_as_if_undisturbed(results, at):
    assert len(results[f"relay {at}"][0]["losses"]) == 2
    assert_matches(results[f"relay {at}"], undivided({**BIASED, "steps": 2 * at + 2}))


def test_bf16_is_close_to_fp32_and_not_the_same(results):
    assert results["bf16"][0]["losses"] == pytest.approx(undivided(BF16)["losses"], rel=2e-2)
    assert distance(results["bf16"], undivided(BF16)) > 2e-6


def test_a_model_on_the_meta_device_starts_the_same_when_divided(results):
    assert_matches(results["divided from meta"], results["whole from meta"][0])


def test_experts_that_cannot_be_dealt_evenly_are_refused_unless_the_model_keeps_them_whole():
    model = build("routed", experts=3)
    with pytest.raises(flexor.StrategyError, match=r"the 3 experts of `layers\.0\.1` cannot be divided evenly"):
        _experts.plan(model, architecture_of(model), Mesh(data=2, expert=2))
    model.flexor_architecture["experts"] = []
    assert _experts.plan(model, architecture_of(model), Mesh(tensor=2)) == set()


def test_the_model_may_be_the_layer_itself():
    layer = kernels.MoE(8, 8, 4, 2)
    assert _experts.plan(layer, architecture_of(layer), Mesh(data=2, expert=2)) == {layer}
