"""Refuses the Trainers that would train wrongly under `make_elastic`, and says what to use instead."""

import os
from collections.abc import Iterator

import transformers
from transformers import Trainer

#: The private methods of Trainer that `Elastic` overrides or calls.
_NEEDED = (
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "_finalize_training",
    "_maybe_log_save_evaluate",
    "_get_num_items_in_batch",
    "_track_num_input_tokens",
)
#: What a subclass may not replace, since the samples of a step and their order are Flexor's to choose.
_RESERVED = ("get_train_dataloader", "_get_train_sampler", "_inner_training_loop", "_run_epoch")
#: What a subclass may replace, but an attribute of the Trainer itself would hide from `Elastic`.
_WRAPPED = ("train", "get_batch_samples", "training_step")


def check(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"`trainer` is a {type(trainer).__name__}, and must be a transformers.Trainer")
    if missing := [name for name in _NEEDED if not hasattr(Trainer, name)]:
        raise RuntimeError(
            f"the Trainer of transformers {transformers.__version__} has no `{missing[0]}`, which Flexor builds on: "
            "install transformers 5.17"
        )
    if obstacles := [*_layout_problems(trainer), *_data_problems(trainer), *_argument_problems(trainer)]:
        raise ValueError(f"this Trainer cannot be made elastic. {' '.join(obstacles)}")


def _layout_problems(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed keeps the optimizer's state to itself: use `fsdp=True` in its place."
    elif trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        yield 'FSDP1 hides which elements a rank has: set `fsdp_config={"version": 2}`.'
    elif state.distributed_type in ("XLA", "MEGATRON_LM") or args.parallel_mode.value == "sagemaker_model_parallel":
        yield "XLA, Megatron-LM and SageMaker's model parallelism have loops of their own: use DDP or FSDP2."
    config = state.parallelism_config
    if trainer.get_tp_size() > 1 or (config is not None and config.non_data_parallel_size > 1):
        yield "Each rank gets other samples, which rules out tensor, context and sequence parallelism: use FSDP2."
    if args.n_gpu > 1:
        yield f"One process would use {args.n_gpu} GPUs: start one for each, with `flexor run --nproc-per-node=gpu`."
    if (workers := int(os.environ.get("WORLD_SIZE", 1))) != args.world_size:
        yield f"Each of the {workers} workers would train alone: without an accelerator, set `use_cpu=True`."


def _data_problems(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    for name in _RESERVED:
        if name in vars(trainer) or getattr(type(trainer), name) is not getattr(Trainer, name):
            yield f"It has its own `{name}`, where Flexor must choose each step's samples: use `flexor.Loop`."
    for name in _WRAPPED:
        if name in vars(trainer):
            yield f"Its `{name}` was assigned, and would bypass Flexor's: define it in a subclass."
    if args.train_sampling_strategy not in ("random", "sequential"):
        yield f'`train_sampling_strategy` is "{args.train_sampling_strategy}": make it "random" or "sequential".'
    if trainer.accelerator.split_batches:
        yield "`split_batches` makes a micro-batch depend on the number of workers: give `global_batch` instead."
    if args.auto_find_batch_size:
        yield "`auto_find_batch_size` would change the batch on one rank alone: turn it off."
    if args.ignore_data_skip:
        yield "`ignore_data_skip` would repeat samples: turn it off, since resuming reads no finished sample."


def _argument_problems(trainer: Trainer) -> Iterator[str]:
    args = trainer.args
    optimizer = getattr(args.optim, "value", args.optim)
    if any(kind in optimizer for kind in ("lomo", "layerwise", "schedule_free")):
        yield f'`optim` is "{optimizer}", which changes the weights outside `optimizer.step`: choose another.'
    if args.enable_jit_checkpoint:
        yield "`enable_jit_checkpoint` would end training at a resize: turn it off, since Flexor saves before one."
