"""A worker that runs the cases of a JSON file in turn, since a launch costs more than any of them."""

import contextlib
import functools
import itertools
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import flexor
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama  # noqa: F401 (up here, the standby imports it once for all ranks)
from flexor.accelerate import _split
from flexor.accelerate._apply import apply
from flexor.accelerate._link import Activations
from flexor.runtime.parallel.description import Parallelism
from flexor.strategy import Mesh, Pool, Strategy
from torch.distributed.tensor import DTensor

if __package__:
    from .models import BATCHES, build, collate, loss_of, make_optimizer, sentences
else:
    from models import BATCHES, build, collate, loss_of, make_optimizer, sentences

CLIP = 0.5


def train(model, strategy=None, *, config=None, steps=3, checkpoint=None, pod_size=None):
    """With no strategy it is one plain process. Other ranks than 0 build other weights, which must not count."""
    model = build(model, seed=dist.get_rank() if strategy else 0, **(config or {}))
    if strategy is None:
        return fit(model, make_optimizer(model.parameters()), steps, checkpoint, torch.nn.utils.clip_grad_norm_)
    with mock.patch.dict(os.environ, {"GROUP_RANK": str(dist.get_rank() // pod_size)} if pod_size else {}):
        return fit(*accelerated(model, strategy), steps, checkpoint)


def resume(model, strategy_file, steps, checkpoint, config=None, save_to=None):
    """As a user's script does it."""
    model, optimizer = flexor.auto_accelerate(
        build(model, **(config or {})),
        make_optimizer,
        load_strategy=strategy_file,
        checkpoint=checkpoint,
        save_strategy_to_file=save_to,
    )
    return fit(model, optimizer, steps, checkpoint)


def fit(model, optimizer, steps, checkpoint, clip=flexor.clip_grad_norm_):
    losses = []
    norms = []
    for step in flexor.Loop(
        model, optimizer, sentences(), **BATCHES, steps=steps, collate_fn=collate, checkpoint=checkpoint
    ):
        losses.append(step.run(loss_of))
        if step.index == 0:  # FSDP2 would stay gathered after this, through the clipping and the step.
            with torch.no_grad():
                loss_of(model, collate(sentences()[:2]))
        norms.append(clip(model.parameters(), CLIP).item())
        optimizer.step()
    result = {"losses": losses, "norms": norms, **holdings(model, optimizer)}
    with torch.no_grad():
        return {**result, "evaluation": loss_of(model.eval(), collate(sentences()[:4]))[0].item()}


def own_loop(model, strategy=None, *, config=None, freezes=False):
    """Without Loop. Every replica gets one micro-batch of the same length, so that their mean is the whole batch's."""
    model = build(model, **(config or {}))
    tokens = torch.stack([each[:3] for each in sentences()[:4]])
    if strategy is None:
        optimizer = make_optimizer(model.parameters())
        clip = torch.nn.utils.clip_grad_norm_
        scale = flexor.accelerate.LossScale(torch.device("cpu"), is_enabled=False)
    else:
        (model, optimizer) = accelerated(model, strategy)
        clip = flexor.clip_grad_norm_
        scale = flexor.accelerate.loss_scale(model)
        rank, size = flexor.accelerate.data_rank(model)
        tokens = tokens[rank::size]
    norms = []
    for step in range(2):
        if freezes:
            next(model.parameters()).requires_grad_(step == 0)
        scale.scale(loss_of(model, tokens)[0]).backward()
        scale.unscale_(model.parameters())
        norms.append(clip(model.parameters(), CLIP, norm_type=float("inf")).item())
        optimizer.step()
        optimizer.zero_grad()
    return {"norms": norms, **holdings(model, optimizer)}


def thaw(model, strategy=None, *, config=None, checkpoint=None):
    """Only the last parameter trains at first, then all, and then the first. With a path, it restarts between."""
    for steps in (3, 4) if checkpoint else (4,):
        module = build(model, **(config or {})).requires_grad_(False)
        names = [name for name, _ in module.named_parameters()]
        module.get_parameter(names[-1]).requires_grad_()
        module, optimizer = accelerated(module, strategy) if strategy else (module, make_optimizer(module.parameters()))
        options = {**BATCHES, "collate_fn": collate, "checkpoint": checkpoint}
        for step in flexor.Loop(module, optimizer, sentences(), steps=steps, **options):
            for name, parameter in module.named_parameters() if step.index in (1, 2) else ():
                parameter.requires_grad_(step.index == 1 or name.removeprefix("module.") in names[:3])
            step.run(loss_of)
            optimizer.step()
    return holdings(module, optimizer)


def unrepeatable(model, strategy):
    """Each rank's backward pass is a little off, as on a GPU."""
    model, optimizer = accelerated(build(model), strategy)

    def disturb(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * (1 + 1e-3 * dist.get_rank() * gradient.sign()))

    model.model.norm.register_forward_hook(disturb)
    return fit(model, optimizer, 3, None)


def start(model, strategy, config=None):
    """The initial weights of a model that is built on the meta device."""
    model, optimizer = accelerated(build(model, device="meta", **(config or {})), strategy)
    with torch.no_grad():
        return {**holdings(model, optimizer), "evaluation": loss_of(model, collate(sentences()[:4]))[0].item()}


def overflow(strategy, checkpoint):
    """In fp16, only the first stage's gradients overflow in step 0. Then a new loop resumes."""
    seen = []
    for steps in (2, 3):
        model, optimizer = accelerated(build("gpt"), strategy)
        scale = flexor.accelerate.loss_scale(model)
        for step in flexor.Loop(
            model, optimizer, sentences(), **BATCHES, steps=steps, collate_fn=collate, checkpoint=checkpoint
        ):
            scale.factor = 8.0 if step.index == 0 else scale.factor
            before = holdings(model, optimizer)["weights"]
            with model.tokens.register_forward_hook(_overflow) if step.index == 0 else contextlib.nullcontext():
                step.run(loss_of)
            optimizer.step()
            after = holdings(model, optimizer)["weights"]
            seen.append((scale.factor, any(not torch.equal(before[name], after[name]) for name in after)))
    return {"seen": seen}


def unequal_pools():
    """The second pool takes three times as long over a layer, and the first stalls once."""
    pools = (Pool("fast", 0, 1), Pool("slow", 1, 1))
    model = build("gpt", layers=8)
    whole = build("gpt", layers=8)
    random = torch.get_rng_state()
    calls = itertools.count()
    spent = []

    def linear(*_):
        spent.append(0.03 if dist.get_rank() else 0.5 if next(calls) == 5 else 0.01)

    clock = mock.Mock(perf_counter=lambda: sum(spent))
    with mock.patch.object(_split.nn.functional, "linear", linear), mock.patch.object(_split, "time", clock):
        result = holdings(*apply(model, make_optimizer, Strategy(Mesh(pipeline=2), pools=pools)))
    is_untouched = all(torch.equal(whole.get_parameter(name), each) for name, each in result["weights"].items())
    return {**result, "is_untouched": is_untouched and torch.equal(random, torch.get_rng_state())}


def graphs(model, strategy, config=None):
    """How many graphs one forward pass compiles."""
    seen = []
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=lambda it, _: seen.append(it) or it)):
        model, _ = accelerated(build(model, **(config or {})), strategy)
    loss_of(model, collate(sentences()[:2]))
    return {"graphs": len(seen)}


def expert_types(model, strategy):
    """The types of the weights that reach `grouped_mm`, and of their gradients."""
    model, _ = accelerated(build(model), strategy)
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as product:
        loss_of(model, collate(sentences()[:2]))[0].backward()
    weights = (call.args[1] for call in product.call_args_list)
    gradients = (it.grad for it in model.parameters())
    return {"weights": {it.dtype for it in weights}, "gradients": {it.dtype for it in gradients}}


def changed_between_layers():
    """Each stage runs alone, so that none waits for the one that refuses."""
    model, _ = accelerated(build("chain", squashes=True), {"pipeline": 2})
    arrived = Activations([torch.ones(3, 8)], {}) if dist.get_rank() else None
    try:
        Parallelism.of(model).partition.pipeline._stage.run(lambda: model(collate(sentences()[:1])), arrived)
    except flexor.StrategyError as error:
        return str(error)
    return ""


def misuse(model, strategy, how=None, config=None, architecture=None):
    model = build(model, **(config or {}))
    tokens = collate(sentences()[:2])
    if architecture is not None:
        model.flexor_architecture = architecture
    if how == "lbfgs":
        apply(model, torch.optim.LBFGS, Strategy(Mesh(data=2), sharding="zero1"))
    model, optimizer = accelerated(model, strategy)
    options = {"exact": {"exact": True}, "scaler": {"scaler": torch.amp.GradScaler("cpu")}}.get(how, {})
    if how == "call":
        model(tokens)
    if how == "batches by rank":
        model(tokens + dist.get_rank())
    if how == "part":
        model.tokens(tokens).sum().backward()
    for step in flexor.Loop(model, optimizer, sentences(), **BATCHES, steps=1, collate_fn=collate, **options):
        if how == "clip":
            step.run(loss_of)
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        next(step.batches())
    return {}


def accelerated(model, strategy):
    mesh = {key: value for key, value in strategy.items() if key in ("data", "tensor", "pipeline", "expert")}
    return apply(
        model, make_optimizer, Strategy(Mesh(**mesh), **{key: strategy[key] for key in strategy.keys() - mesh})
    )


def holdings(model, optimizer):
    """This rank's parameters, made whole, and how many elements of them and of Adam's state it really has."""
    parameters = {name.removeprefix("module."): each.detach() for name, each in model.named_parameters()}
    states = getattr(optimizer, "optim", optimizer).state.values()
    return {
        "weights": {name: (it.full_tensor() if isinstance(it, DTensor) else it) + 0 for name, it in parameters.items()},
        "held": {name: _held(each) for name, each in parameters.items()},
        "state": sum(_held(state["exp_avg"]) for state in states if state),
    }


def _held(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel()


def _overflow(_module, _inputs, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * torch.inf)


def run(case):
    return globals()[case.get("run", "train")](**{key: value for key, value in case.items() if key != "run"})


def main(cases, folder):
    world = flexor.init()
    results = {}
    warnings.filterwarnings("ignore", "Loop has nowhere to save|.* keeps running statistics")
    warnings.filterwarnings("error", "The strategy's precision is fp16")
    # This traces as the default does, and spares the C++ compiler half a minute.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    for name, case in json.loads(cases.read_text()).items():
        print(f"rank {world.rank}: {name}", flush=True)
        try:
            results[name] = run(case)
        except (ValueError, RuntimeError) as error:
            if case.get("run") != "misuse":
                raise
            results[name] = {"error": f"{type(error).__name__}: {error}"}
    torch.save(results, folder / f"{world.rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
