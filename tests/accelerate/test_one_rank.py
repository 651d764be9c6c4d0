"""What needs no second process."""

import copy
import functools

import flexor
import pytest
import torch
import torch.distributed as dist
from flexor import kernels
from flexor.accelerate import _experts
from flexor.accelerate._apply import apply
from flexor.accelerate._grid import Grid
from flexor.accelerate._split import divide_layers
from flexor.strategy import Mesh, Strategy
from torch import nn

from .models import build, collate, loss_of, make_optimizer, sentences


@pytest.fixture(scope="module", autouse=True)
def _leave_no_group():
    had_one = dist.is_initialized()
    yield
    if dist.is_initialized() and not had_one:
        dist.destroy_process_group()


def described(**architecture):
    model = build("gpt")
    model.flexor_architecture = architecture
    return model


@pytest.mark.parametrize(
    ("model", "strategy", "message"),
    [
        (lambda: build("gpt"), Strategy(mesh=None), "unlike meshes. That is for Megatron-style scripts"),
        (lambda: build("gpt"), Strategy(Mesh(context=2)), "mesh.context is 2. That is for Megatron-style scripts"),
        (lambda: build("gpt"), Strategy(Mesh(data=2)), "takes 2 ranks .* and there are 1"),
        (lambda: build("gpt"), Strategy(layers=6), "is for 6 layers, and GPT has 4"),
        (lambda: build("gpt"), Strategy(kernels=("moe",)), "no layer of GPT uses"),
        (lambda: nn.Linear(2, 2), Strategy(activation_checkpointing=True), "none was found in Linear"),
        (lambda: nn.LazyLinear(2), Strategy(), "`weight` has no shape yet"),
        (nn.ReLU, Strategy(), "no parameter to train"),
        (lambda: described(layer="blocks"), Strategy(), "unknown key 'layer'"),
        (lambda: described(first=["words"]), Strategy(), "names 'words', and GPT has no such module"),
        (lambda: described(layers="head"), Strategy(), "name one ModuleList or Sequential"),
        (lambda: apply(build("gpt"), make_optimizer, Strategy())[0], Strategy(), "already"),
        (lambda: build("odd", device="meta"), Strategy(), "`temperature` is on the meta device, and nothing"),
    ],
)
def test_a_strategy_that_does_not_fit_is_named_with_its_cure(model, strategy, message):
    with pytest.raises(flexor.StrategyError, match=message):
        apply(model(), make_optimizer, strategy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.SGD(nn.Linear(1, 1).parameters()), "must be a function of the parameters"),
        (lambda parameters: None, "must return an Optimizer"),
        (lambda _: torch.optim.SGD(nn.Linear(1, 1).parameters()), "use the parameters that it is given"),
    ],
)
def test_a_wrong_optimizer_is_named_with_its_cure(make, message):
    with pytest.raises((TypeError, flexor.StrategyError), match=message):
        apply(build("gpt"), make, Strategy())


def test_init_weights_is_refused_where_it_would_do_nothing():
    with pytest.raises(flexor.StrategyError, match="is for a model on the meta device"):
        apply(build("gpt"), make_optimizer, Strategy(), init_weights=print)


def test_weights_from_the_meta_device_follow_the_seed_and_use_up_no_random_numbers():
    def weights(seed):
        model = build("llama", seed, "meta", tie_word_embeddings=True)
        random = torch.get_rng_state()
        apply(model, make_optimizer, Strategy())
        assert torch.equal(random, torch.get_rng_state())
        assert model.lm_head.weight is model.model.embed_tokens.weight and not model.lm_head.weight[0].any()
        assert torch.equal(model.model.rotary_emb.inv_freq, build("llama").model.rotary_emb.inv_freq)
        return torch.stack([layer.mlp.up_proj.weight for layer in model.model.layers])

    first = weights(0)
    assert torch.equal(first, weights(0)) and not torch.equal(first, weights(1)) and not torch.equal(*first)
    assert first.std().item() == pytest.approx(0.2, rel=0.1)


def test_init_weights_takes_the_place_of_reset_parameters():
    def ones(module):
        for parameter in module.parameters(recurse=False):
            nn.init.ones_(parameter)

    model, _ = apply(build("odd", device="meta"), make_optimizer, Strategy(), init_weights=ones)
    assert all((each == 1).all() for each in model.parameters()) and not model.embedding.weight.requires_grad


def test_buffers_on_the_meta_device_are_initialised_too():
    model, _ = apply(build("normed", device="meta"), make_optimizer, Strategy())
    torch.testing.assert_close(dict(model.named_buffers()), dict(build("normed").named_buffers()))


def test_a_module_that_keeps_its_own_list_of_weights_gets_the_real_ones():
    model, _ = apply(nn.LSTM(2, 2, device="meta"), make_optimizer, Strategy())
    assert model(torch.ones(3, 2))[0].isfinite().all()


def test_activation_checkpointing_runs_each_layer_again():
    model, _ = apply(build("llama"), make_optimizer, Strategy(activation_checkpointing=True))
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    loss_of(model, collate(sentences()[:2]))[0].backward()
    assert len(calls) == 2


def test_a_copy_of_a_compiled_model_computes_with_its_own_weights(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, _ = apply(nn.Linear(2, 2, bias=False), make_optimizer, Strategy(compile=True))
    average = copy.deepcopy(model)
    nn.init.zeros_(average.weight)
    assert model(torch.ones(2)).any() and not average(torch.ones(2)).any()


def test_fp16_without_loss_scaling_is_warned_of():
    _, optimizer = apply(build("gpt"), make_optimizer, Strategy(precision="fp16"))
    with pytest.warns(UserWarning, match="unless the loss is scaled"):
        optimizer.step()


@pytest.mark.parametrize(
    ("layers", "costs", "split"),
    [(8, [1, 1], [4, 4]), (8, [1, 1, 1], [3, 3, 2]), (9, [2, 1], [3, 6]), (3, [1, 100], [2, 1])],
)
def test_layers_are_split_so_that_the_slowest_stage_is_fastest(layers, costs, split):
    assert divide_layers(layers, costs) == split


@pytest.mark.parametrize("nowhere", [-1, 4, 9])
def test_dealt_experts_add_nothing_for_a_choice_that_names_no_expert(nowhere: int) -> None:
    model = build("mixtral")
    kernels.swap_in(model, ["moe"])
    whole = model.model.layers[0].mlp.experts
    dealt = copy.deepcopy(whole)
    flexor.init()
    _experts.split(dealt, Grid(Mesh(), "none", torch.device("cpu")))
    tokens = torch.randn(9, 16, requires_grad=True)
    weights = torch.rand(9, 2, requires_grad=True)
    choices = torch.rand(9, 4).topk(2).indices.where(torch.arange(18).view(9, 2) % 3 > 0, nowhere)

    def results(experts: nn.Module) -> list[torch.Tensor]:
        out = experts(tokens, choices, weights)
        return [out, *torch.autograd.grad(out.square().sum(), [tokens, weights])]

    torch.testing.assert_close(results(dealt), results(whole))


def test_a_strategy_can_ask_for_fp8_experts():
    document = {"version": 1, "kernels": ["moe_fp8"]}
    flexor.init()
    model, _ = flexor.auto_accelerate(build("routed"), make_optimizer, load_strategy=document)
    assert [each.precision for each in model.modules() if isinstance(each, kernels.MoE)] == ["fp8"] * 2
