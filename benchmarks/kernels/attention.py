"""Error and speed of attention in bf16, beside PyTorch's backends. Only work on real tokens counts."""

import argparse
from functools import partial
from unittest import mock

import torch
from flexor import kernels
from timing import describe_machine, relative_error, sustained_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

# head size, heads, key heads, causal, padded
CASES = {
    "dim 64": (64, 32, 32, False, False),
    "dim 128": (128, 16, 16, False, False),
    "dim 128, causal": (128, 16, 16, True, False),
    "dim 128, causal, 32 heads on 8": (128, 32, 8, True, False),
    "dim 64, padded-causal": (64, 32, 32, True, True),
    "dim 128, padded-causal": (128, 16, 16, True, True),
}
# batch, queries, keys, padded; with 32 heads of 128 on 8. Causal, but for decoding, which has one query.
SMALL_CASES = [
    (1, 128, 128, False),
    (8, 512, 512, False),
    (2, 64, 64, True),
    (2, 128, 128, True),
    (4, 128, 128, True),
    (32, 32, 32, True),
    (8, 256, 256, True),
    (4, 1024, 1024, True),
    (1, 1, 2048, False),
    (1, 1, 32768, False),
    (32, 1, 8192, False),
    (2, 1, 2048, True),
    (32, 1, 512, True),
    (32, 1, 8192, True),
    (1, 1, 32768, True),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="*", type=int, default=[2048, 8192])
    parser.add_argument("--small", action=argparse.BooleanOptionalAction, default=True, help="time small cases too")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    print(f"{describe_machine()}; TFLOP/s forward and backward, and the time of both over that of flexor")
    for length in options.lengths:
        for name, case in CASES.items():
            print(f"\n{f'{length}, {name}':40}{'error':>9}{'forward':>9}{'backward':>9}{'ms':>8}{'over flexor':>13}")
            measure(length, *case)
    if options.small:
        print("\nµs a call, with the host's time: both passes, or the forward one for decoding")
        print(
            f"{'batch, queries, keys':28}{'flexor':>9}{'our kernel':>12}{'torch path':>12}{'default SDPA':>15}"
            f"{'over flexor':>13}  path"
        )
        for case in SMALL_CASES:
            measure_small(*case)


def measure(length, dim, heads, key_heads, causal, padded):
    batch = max(1, (65536 if padded else 32768) // length)
    q, k, v, grad = (
        torch.randn(batch, length, count, dim, device="cuda", dtype=torch.bfloat16)
        for count in (heads, key_heads, key_heads, heads)
    )
    lengths = torch.linspace(length, length / 10 if padded else length, batch).long()
    lengths[1:] = lengths[1:][torch.randperm(batch - 1)]
    mask = (torch.arange(length) < lengths[:, None]).cuda()
    flops = 4 * dim * heads * lengths.square().sum().item() / (2 if causal else 1)

    # Each form is a function, its inputs, and the gradient of its result.
    dense = (q, k, v), grad
    forms = {"flexor": (partial(kernels.attention, causal=causal, padding_mask=mask if padded else None), *dense)}
    if padded:
        bounds = pad(lengths.cumsum(0), (1, 0)).int().cuda()
        forms["varlen_attn, unpadded beforehand"] = (
            lambda *x: varlen_attn(*x, bounds, bounds, length, length, window_size=(-1, 0)),
            (q[mask], k[mask], v[mask]),
            grad[mask],
        )
        visible = mask[:, None, None, :] & torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        forms["SDPA, default, mask built beforehand"] = partial(sdpa, attn_mask=visible), *dense
    else:
        # A mask, even one that hides nothing, sends a call of this size to our kernel.
        forms["our kernel"] = partial(kernels.attention, causal=causal, padding_mask=mask), *dense
        forms["SDPA, default"] = partial(sdpa, is_causal=causal), *dense
        for name, backend in (("cuDNN", SDPBackend.CUDNN_ATTENTION), ("flash", SDPBackend.FLASH_ATTENTION)):
            forms[f"SDPA, {name}"] = sdpa_kernel(backend)(partial(sdpa, is_causal=causal)), *dense

    forwards = {}
    backwards = {}
    errors = {}
    exact = exact_first_head(q, k, v, grad, causal)
    for name, (function, inputs, upstream) in forms.items():
        inputs = [x.detach().requires_grad_() for x in inputs]
        forwards[name] = partial(function, *inputs)
        out = forwards[name]()
        backwards[name] = partial(torch.autograd.grad, out, inputs, upstream, retain_graph=True)
        firsts = (
            x.flatten(0, -3)[:length, : y.shape[1]] for x, y in zip((out, *backwards[name]()), exact, strict=True)
        )
        errors[name] = max(map(relative_error, firsts, exact))

    forward = sustained_seconds(forwards)
    backward = sustained_seconds(backwards)
    for name in forms:
        both = forward[name] + backward[name]
        print(
            f"{name:40}{errors[name]:9.1e}{flops / forward[name] / 1e12:9.0f}{2.5 * flops / backward[name] / 1e12:9.0f}"
            f"{both * 1e3:8.2f}{both / (forward['flexor'] + backward['flexor']):12.2f}x"
        )


def measure_small(batch, queries, keys, padded):
    """The public call beside PyTorch's default, which gets its mask built beforehand, and beside each of its paths."""
    training = queries > 1
    q, k, v, grad = (
        torch.randn(batch, rows, heads, 128, device="cuda", dtype=torch.bfloat16)
        for rows, heads in ((queries, 32), (keys, 8), (keys, 8), (queries, 32))
    )
    inputs = [x.requires_grad_(training) for x in (q, k, v)]
    mask = None
    default = partial(sdpa, is_causal=training)
    if padded:
        mask = (torch.arange(keys) < torch.linspace(keys, keys / 10, batch)[:, None]).cuda()
        earlier = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril(keys - queries)
        default = partial(sdpa, attn_mask=mask[:, None, None, :] & earlier)
    public = partial(kernels.attention, causal=training, padding_mask=mask)

    def step(function):
        out = function(*inputs)
        return torch.autograd.grad(out, inputs, grad) if training else out

    seconds = sustained_seconds({"flexor": partial(step, public), "default": partial(step, default)})
    path = kernels.last_path("attention").name
    with mock.patch.object(kernels._attention, "_too_small", lambda *_: None):
        seconds |= sustained_seconds({"ours": partial(step, public)})
    with kernels.limit_path("torch"):
        seconds |= sustained_seconds({"torch": partial(step, public)})
    name = f"{batch}, {queries}, {keys}{', padded' if padded else ''}"
    print(
        f"{name:28}{seconds['flexor'] * 1e6:9.0f}{seconds['ours'] * 1e6:12.0f}{seconds['torch'] * 1e6:12.0f}"
        f"{seconds['default'] * 1e6:15.0f}{seconds['default'] / seconds['flexor']:12.2f}x  {path}"
    )


def sdpa(q, k, v, **options):
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*inputs, enable_gqa=q.shape != k.shape, **options).transpose(1, 2)


def exact_first_head(q, k, v, grad, causal):
    """The result and gradients in float64, for the first key head of the first sequence, which has no padding."""
    group = q.shape[2] // k.shape[2]
    inputs = [x[:1, :, :heads].double().requires_grad_() for x, heads in ((q, group), (k, 1), (v, 1))]
    out = sdpa(*inputs, is_causal=causal)
    return [x[0].detach() for x in (out, *torch.autograd.grad(out, inputs, grad[:1, :, :group].double()))]


if __name__ == "__main__":
    main()
