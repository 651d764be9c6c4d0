"""A load repeats what training has frozen, unfrozen and regrouped, and keeps what an edit of the script has."""

import flexor
import pytest
import torch
from torch import nn

from .regrouping import STEPS, add_group, make, rearrange, train, unfreeze, weights


def flags(state):
    return [parameter.requires_grad for parameter in state["model"].parameters()]


def sizes(state):
    return [len(group["params"]) for group in state["optimizer"].param_groups]


@pytest.mark.parametrize("change", [unfreeze, rearrange])
def test_training_that_is_restarted_after_every_step_ends_as_one_undisturbed_process(keeper, tmp_path, change):
    for step in range(STEPS):
        store = keeper.open(tmp_path)
        state = make(step)
        assert (store.load(state) or 0) == step
        store.save(step + 1, train(state, change, [step]))
    undisturbed = train(make(0), change, range(STEPS))
    assert torch.equal(weights(state), weights(undisturbed)) and flags(state) == flags(undisturbed)


@pytest.mark.parametrize("change", [unfreeze, rearrange])
@pytest.mark.parametrize("saved_at", [2, 4])
def test_a_script_that_never_loaded_is_resumed_too(keeper, tmp_path, change, saved_at):
    keeper.open(tmp_path).save(saved_at, train(make(0), change, range(saved_at)))
    keeper.open(tmp_path).load(state := make(1))
    train(state, change, range(saved_at, STEPS))
    assert torch.equal(weights(state), weights(train(make(0), change, range(STEPS))))


def test_going_back_in_one_process_undoes_the_changes_since(keeper, tmp_path):
    store = keeper.open(tmp_path)
    store.load(state := make(0))
    store.save(1, train(state, unfreeze, [0]))
    store.load(train(state, unfreeze, range(1, 5)))
    assert flags(state) == flags(make(0)) and sizes(state) == [2, 2]
    train(state, unfreeze, range(1, STEPS))
    assert torch.equal(weights(state), weights(train(make(0), unfreeze, range(STEPS))))


def test_a_script_that_is_edited_to_train_other_layers_trains_those(keeper, tmp_path):
    store = keeper.open(tmp_path)
    store.load(state := make(0))
    store.save(2, train(state, unfreeze, range(2)))

    edited = make(1)
    edited["model"][2].requires_grad_(False)
    edited["optimizer"].param_groups[0]["params"].append(edited["model"][0].bias.requires_grad_(True))
    keeper.open(tmp_path).load(edited)
    assert flags(edited) == [False, True, True, True, False, False, True, True] and sizes(edited) == [3, 2, 2]


def test_weights_that_are_loaded_without_the_optimizer_stay_frozen(keeper, tmp_path):
    keeper.open(tmp_path).save(4, train(make(0), unfreeze, range(4)))
    keeper.open(tmp_path).load(state := {"model": make(1)["model"].requires_grad_(False)})
    assert not any(flags(state))


def test_an_added_group_keeps_its_parameters_names(keeper, tmp_path):
    def named():
        model = nn.Sequential(nn.Linear(1, 1), nn.PReLU())
        return {"model": model, "optimizer": torch.optim.SGD(model[:1].named_parameters())}

    saved = named()
    saved["optimizer"].add_param_group({"params": saved["model"][1:].named_parameters()})
    keeper.open(tmp_path).save(1, saved)
    keeper.open(tmp_path).load(state := named())
    assert state["optimizer"].state_dict() == saved["optimizer"].state_dict()


def test_what_cannot_be_repeated_is_refused_and_nothing_is_changed(keeper, tmp_path):
    def refusal(name, saved, loaded, change):
        store = keeper.open(tmp_path / name)
        store.load(saved)
        change(saved)
        store.save(1, saved)
        before = sizes(loaded)
        with pytest.raises(flexor.CheckpointError) as error:
            keeper.open(tmp_path / name).load(loaded)
        assert sizes(loaded) == before
        return str(error.value)

    def add_function(state):
        add_group(state, state["model"][0])
        state["scheduler"].lr_lambdas[-1] = lambda step: 0.5**step

    def add_stranger(state):
        state["optimizer"].param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))

    add_group(edited := make(1), edited["model"][0])
    assert "2 groups there, 3 here" in refusal("edited", make(0), edited, lambda state: None)
    assert "3 functions there, 2 here" in refusal("function", make(0), make(1), add_function)
    assert "put their modules in the state" in refusal("stranger", make(0), make(1), add_stranger)
