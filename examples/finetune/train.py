"""Fine-tunes a causal language model on a text file with the Hugging Face Trainer, through faults and resizes."""

import argparse
import re
from pathlib import Path

import flexor
import torch
from flexor import kernels
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

IGNORED_LABEL = -100


def main() -> None:
    args = parse_arguments()
    paragraphs = read_paragraphs(args.text)
    model, tokenizer = load(args.model, args.max_length)
    samples = tokenize(paragraphs, tokenizer, args.max_length)
    try:
        kernels.swap_in(model, ["attention"])  # On Hopper, it skips the padding.
    except ValueError as refusal:
        print(f"The model keeps its own attention: {refusal}")

    has_gpu = torch.cuda.is_available()
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.micro_batch,
        learning_rate=args.learning_rate,
        warmup_steps=args.steps // 10,
        logging_steps=args.log_every,
        use_cpu=not has_gpu,
        bf16=has_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        save_strategy="no",  # Flexor takes the checkpoints.
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, data_collator=pad, train_dataset=samples, processing_class=tokenizer)
    flexor.make_elastic(trainer, global_batch=args.batch)
    trainer.train()
    trainer.save_model()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file, with blank lines between samples")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the fine-tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8, help="samples in a step, over all workers")
    parser.add_argument("--micro-batch", type=int, default=4, help="samples in a forward pass")
    parser.add_argument("--max-length", type=int, default=256, help="tokens in a sample. Longer ones are split")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()
    for name, minimum in {"steps": 1, "log_every": 1, "batch": 1, "micro_batch": 1, "max_length": 2}.items():
        if getattr(args, name) < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}")
    if not args.learning_rate > 0:
        parser.error("--learning-rate must be above 0")
    if args.output.exists() and not args.output.is_dir():
        parser.error(f"--output {args.output} is a file: name a folder")
    return args


def read_paragraphs(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read --text {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"--text {path} is not UTF-8 at byte {error.start}: convert it") from None
    if not text.strip():
        raise SystemExit(f"--text {path} is empty: name a file with text to learn from")
    return re.split(r"\n\s*\n", text.strip())


def load(name: str, max_length: int) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    try:
        # Weights that were published in 16 bits would round small updates away.
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        advice = "Name a causal language model on the Hugging Face Hub, or a folder with one and its tokenizer."
        raise SystemExit(f"cannot load --model {name}: {str(error).splitlines()[0]}\n{advice}") from None
    if max_length > (positions := getattr(model.config, "max_position_embeddings", max_length)):
        raise SystemExit(f"--max-length is {max_length}, and {name} has {positions} positions: lower it")
    return model, tokenizer


def tokenize(paragraphs: list[str], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[list[int]]:
    encoded = tokenizer([each + (tokenizer.eos_token or "") for each in paragraphs], verbose=False)["input_ids"]
    # A piece of one token has nothing to predict.
    samples = [
        tokens[start : start + max_length] for tokens in encoded for start in range(0, len(tokens) - 1, max_length)
    ]
    if not samples:
        raise SystemExit("no paragraph of --text has two tokens: check the file, and that --model has its tokenizer")
    return samples


def pad(samples: list[list[int]]) -> dict[str, Tensor]:
    """It needs no padding token, which many tokenizers lack."""
    labels = pad_sequence([torch.tensor(each) for each in samples], batch_first=True, padding_value=IGNORED_LABEL)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED_LABEL).long(), "labels": labels}


if __name__ == "__main__":
    main()
