"""Trains a byte-level GPT on a text file with DDP. It is an ordinary torchrun script, and knows nothing of Flexor.

It has the two habits that any elastic script needs: it resumes from a checkpoint that it replaces atomically,
and its batches depend on the step and not on the number of workers.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from model import GPT
from torch import Tensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="any text file (default: the English of Python's own help)")
    parser.add_argument("--checkpoint-dir", type=Path, default=os.environ.get("FLEXOR_CHECKPOINT_PATH"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--log-every", type=int, default=20)
    parser.add_argument("--batch", type=int, default=24, help="sequences in a step, over all workers")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    return parser.parse_args()


def read_text(path: Path | None, context: int) -> Tensor:
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        raise SystemExit(f"cannot read --text {path}: {error.strerror}") from None
    if len(text) <= context:
        raise SystemExit(f"--text {path} has {len(text)} bytes: it needs more than --context, which is {context}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def sample(text: Tensor, step: int, batch: int, context: int) -> Tensor:
    """The sequences of one step, each with the byte that follows it."""
    starts = torch.randint(len(text) - context, (batch, 1), generator=torch.Generator().manual_seed(step))
    return text[starts + torch.arange(context + 1)].long()


def save(state: dict[str, object], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def train(args: argparse.Namespace, text: Tensor, device: torch.device) -> None:
    rank = dist.get_rank()
    size = dist.get_world_size()
    if args.batch < size:
        raise SystemExit(f"--batch {args.batch} leaves some of the {size} workers with nothing: raise it")

    torch.manual_seed(0)
    model = GPT(args.context, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    checkpoint = args.checkpoint_dir and args.checkpoint_dir / "gpt.pt"
    done = 0
    if checkpoint and checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    parallel = DistributedDataParallel(model)

    for step in range(done + 1, args.steps + 1):
        share = sample(text, step, args.batch, args.context)[rank::size].to(device)
        logits = parallel(share[:, :-1])
        # DDP averages over workers, whose shares may differ in size. This makes that the mean over the whole batch.
        loss = F.cross_entropy(logits.flatten(0, 1), share[:, 1:].flatten()) * len(share) * size / args.batch
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        is_last = step == args.steps
        if step % args.log_every == 0 or is_last:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}  loss {total.item() / size:.3f}  workers {size}")
        if checkpoint and rank == 0 and (step % args.save_every == 0 or is_last):
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text, args.context)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # The DDP model must go before the group: if it holds the last reference, PyTorch 2.11's gloo can deadlock.
    train(args, text, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
