"""A strategy with our kernels, on a GPU."""

import flexor
import pytest
import torch
import transformers
from flexor import kernels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STRATEGY = {"version": 1, "precision": "bf16", "compile": True}
SIZES = {"num_hidden_layers": 2, "vocab_size": 128, "hidden_size": 128, "moe_intermediate_size": 64}
SIZES |= {"num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
STEPS = 40


@pytest.fixture
def device():
    joined = torch.distributed.is_initialized()
    yield flexor.init().device
    if not joined:
        torch.distributed.destroy_process_group()


def loss_curve(device, strategy):
    """The embedding and the head are frozen, or they could learn the data without the layers under test."""
    torch.compiler.reset()
    torch.manual_seed(0)
    settings = {"head_dim": 64, "norm_topk_prob": True, "output_router_logits": True, "use_cache": False}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **settings))
    model.model.embed_tokens.requires_grad_(False)
    model.lm_head.requires_grad_(False)
    successors = torch.randperm(128)
    starts = torch.randint(128, (STEPS, 8, 1))
    model, optimizer = flexor.auto_accelerate(model, lambda it: torch.optim.AdamW(it, 1e-3), load_strategy=strategy)

    # Padded, and large enough for our attention kernel.
    mask = (torch.arange(128) < torch.linspace(128, 12, 8)[:, None]).to(device)
    losses = []
    for start in starts:
        tokens = successors[(start + torch.arange(128)) % 128].to(device)
        loss = model(input_ids=tokens, attention_mask=mask, labels=tokens.where(mask, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_our_kernels_train_a_moe_model_along_the_same_loss_curve(device):
    ours = loss_curve(device, {**STRATEGY, "kernels": ["attention", "moe"]})
    if torch.cuda.get_device_capability() == (9, 0):
        for op in ("attention", "attention_backward", "moe", "moe_backward"):
            assert kernels.last_path(op).name == "hopper", kernels.last_path(op)
    assert ours[-1] < 0.7 * ours[0]
    for strategy in (STRATEGY, {"version": 1, "precision": "fp32"}):
        torch.testing.assert_close(ours, loss_curve(device, strategy), rtol=0.01, atol=0)
