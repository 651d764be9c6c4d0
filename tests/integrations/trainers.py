"""Trainers of tiny models, for the tests and for the scripts that they start."""

import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

#: With 10 samples a step and 3 a micro-batch, no size divides the work evenly, and each epoch ends with a short step.
SAMPLES = 24
GLOBAL_BATCH = 10
MICRO_BATCH = 3

torch.set_num_threads(1)  # On tensors this small, threads only wait for each other.


class Texts(torch.utils.data.Dataset):
    """A sample's first token is its index. Samples have different numbers of labels."""

    def __init__(self, length=SAMPLES):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        tokens = torch.randint(32, (8,), generator=torch.Generator().manual_seed(index))
        tokens[0] = index
        return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(8) > 1 + index % 7, -100), "note": "-"}


class Classifier(torch.nn.Module):
    """Its loss is a mean over samples, and it takes no count of labels."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(32, 32)

    def forward(self, input_ids, labels=None):
        logits = self.embedding(input_ids)
        return {"loss": cross_entropy(logits, input_ids[:, 1]), "logits": logits}


class Heedless(Classifier):
    """The Trainer takes its `**kwargs` for a promise to divide by the count of labels."""

    def forward(self, input_ids, labels=None, **kwargs):
        return super().forward(input_ids)


class Thaw(TrainerCallback):
    """The embedding is frozen when DDP is built, and trains from the third step on."""

    def on_init_end(self, args, state, control, model, **_):
        model.transformer.wpe.requires_grad_(False)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 2:
            optimizer.param_groups[0]["params"].append(model.transformer.wpe.weight.requires_grad_())


class StopOnLastRank(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 4 and args.process_index == args.world_size - 1


def summed_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    """Unlike the method that it replaces, it knows nothing of the number of ranks."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed_loss(model(inputs["input_ids"]), inputs["labels"], num_items_in_batch)


class Crash(Exception):
    pass


class At(TrainerCallback):
    """Sets a flag of the Trainer's control at the end of a step or, with none, crashes there."""

    def __init__(self, step, flag=None):
        self.step = step
        self.flag = flag

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.flag is None:
                raise Crash
            setattr(control, self.flag, True)


def gpt(dropout=0.0):
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    return model


def make(folder, model=gpt, kind=Trainer, dataset=None, callbacks=None, loss=None, **arguments):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "per_device_train_batch_size": MICRO_BATCH,
        "max_steps": 7,
        "logging_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Or Adam makes whole steps of the rounding errors in gradients that should be 0.
        "include_num_input_tokens_seen": "all",
    }
    transformers.set_seed(0)
    args = TrainingArguments(str(folder), **{**defaults, **arguments})
    data = {"train_dataset": Texts() if dataset is None else dataset, "eval_dataset": Texts(6)}
    return kind(model(), args, **data, callbacks=callbacks, compute_loss_func=loss)


def outcome(trainer):
    """All that must not depend on sizes and restarts."""
    state = trainer.state
    weights = {name: getattr(it, "full_tensor", it.clone)() for name, it in trainer.model.state_dict().items()}
    kept = ("step", "epoch", "loss", "grad_norm", "learning_rate", "num_input_tokens_seen", "train_loss")
    logs = [{name: float(log[name]) for name in kept if name in log} for log in state.log_history]
    return {"weights": weights, "logs": logs, "steps": state.global_step, "flos": float(state.total_flos)}


#: The ways in which a Trainer comes by its loss, and callbacks that steer it.
LOSSES = {
    "tokens": {},
    "tokens by rank": {"average_tokens_across_devices": False, "dataloader_num_workers": 1},
    "samples": {"model": Classifier},
    "samples, with a count on offer": {"model": Heedless},
    "unfrozen": {"callbacks": [Thaw()]},
    "stopped by one rank": {"callbacks": [StopOnLastRank()]},
    "function": {"loss": summed_loss},
    "subclass": {"kind": OwnLoss},
}
