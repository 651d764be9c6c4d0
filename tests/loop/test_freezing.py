"""Which parameters train, and the optimizer's groups, change while the loop runs."""

import pytest
from torch import nn

from .comparing import distance, global_batches
from .toy import Toy
from .training import thawed_reference

STYLES = {
    **{style: {"style": style} for style in ("plain", "ddp", "ddp zero", "ddp static", "ddp views", "fsdp")},
    "exact": {"style": "ddp", "exact": True},
}
RESUMED = ("plain", "ddp zero", "fsdp")
MISUSES = {"bypass": "each rank would train alone", "unused": "find_unused_parameters"}


def launched(folder):
    cases = {name: {"run": "thaw", **case} for name, case in STYLES.items()}
    resumed = {f"{name} resumed": {**cases[name], "checkpoint": folder / f"thaw {name}"} for name in RESUMED}
    misuses = {how: {"run": "misuse", "how": how, "fails": True} for how in MISUSES}
    return {3: {name: {**case, "stop": 4} for name, case in resumed.items()}, 2: cases | resumed | misuses}


@pytest.mark.parametrize("name", STYLES)
def test_parameters_are_frozen_and_unfrozen_as_in_plain_pytorch(results, name):
    expected = thawed_reference(global_batches(results[2][name]))
    assert all(distance(result, expected) < 2e-6 for result in results[2][name])


@pytest.mark.parametrize("name", RESUMED)
def test_a_restart_at_another_size_keeps_what_was_frozen_and_the_added_group(results, name):
    for result in results[2][f"{name} resumed"]:
        assert len(result["samples"]) == 3
        assert distance(result, results[2]["plain"][0]) < 2e-6


@pytest.mark.parametrize("how", MISUSES)
def test_gradients_that_ddp_has_not_reduced_never_reach_the_optimizer(results, how):
    assert all(MISUSES[how] in result["error"] for result in results[2][how])


def test_a_group_from_outside_the_model_is_refused():
    toy = Toy()
    with pytest.raises(ValueError, match="must be in it from the start"):
        for step in toy.loop:
            toy.optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
            step.run(toy.loss_of)


def test_exact_refuses_a_parameter_that_is_unfrozen_among_the_batches():
    toy = Toy(exact=True)
    toy.model.bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match="set `requires_grad` before"):
        for step in toy.loop:
            step.run(lambda model, batch: toy.loss_of(model.requires_grad_(), batch))
