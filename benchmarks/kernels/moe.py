"""Error and speed of the MoE kernels in bf16, beside the copy ceiling, eager PyTorch and the best compiled form."""

import argparse
from functools import partial

import moe_peers as peers
import torch
from flexor import kernels
from timing import cold_seconds, describe_machine, relative_error, sustained_seconds

# tokens, hidden, inner, experts, top_k
SHAPES = {
    "deepseek": (8192, 7168, 2048, 256, 8),
    "qwen": (8192, 2048, 768, 128, 8),
    "mixtral": (8192, 4096, 14336, 8, 2),
    "small": (128, 7168, 2048, 256, 8),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="*", choices=SHAPES, default=["deepseek"], help="shapes for the single ops")
    parser.add_argument("--layer", nargs="*", choices=SHAPES, default=["qwen", "mixtral"], help="shapes for the layer")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    ceiling = copy_bandwidth()
    print(f"{describe_machine()}; a copy moves {ceiling / 1e9:.0f} GB/s, read plus written")
    for shape in options.ops:
        measure_ops(shape, ceiling)
    for shape in options.layer:
        measure_layer(shape)


def copy_bandwidth():
    source = randn(1 << 29)
    return 2 * source.nbytes / cold_seconds({"copy": partial(torch.empty_like(source).copy_, source)})["copy"]


def measure_ops(shape, ceiling):
    tokens, hidden, inner, experts, top_k = SHAPES[shape]
    print(f"\n{shape:20}{'error':>9}{'µs':>8}{'of copy':>9}{'eager µs':>10}{'compiled µs':>13}")

    def report(name, ours, forms, inputs, exact=None):
        """``forms`` are the peers, eager's first. The bytes moved are those of the ``inputs`` and the results."""
        torch.compiler.reset()
        contenders = {"ours": ours, "eager": partial(forms[0], *inputs)}
        contenders |= {i: partial(torch.compile(form, dynamic=False), *inputs) for i, form in enumerate(forms)}
        seconds = cold_seconds(contenders)
        results = as_tuple(ours())
        moved = sum(t.nbytes for t in (*inputs, *results) if torch.is_tensor(t))
        if isinstance(results, kernels.Quantized):
            results = (peers.dequantize(*results),)
        exact = as_tuple((exact or forms[0])(*map(to_float64, inputs)))
        error = max(map(relative_error, results, exact))
        compiled = min(seconds[i] for i in range(len(forms)))
        print(
            f"{name:20}{error:9.1e}{seconds['ours'] * 1e6:8.1f}{moved / seconds['ours'] / ceiling:9.1%}"
            f"{seconds['eager'] * 1e6:10.1f}{compiled * 1e6:13.1f}"
        )

    logits = randn(tokens, experts)
    route = partial(kernels.route, logits, top_k, align=1)
    report("route", lambda: route().weights, [peers.route], (logits, top_k))

    routing = route()
    weights = routing.weights
    index_map = routing.index_map.long()
    row_slots = routing.row_slots.long()
    x = randn(tokens, hidden)
    rows = randn(tokens * top_k, hidden)
    wide_rows = randn(tokens * top_k, 2 * inner)
    grad = randn(tokens * top_k, inner)
    permutes = [peers.permute, peers.permute_by_scatter]
    finalizes = [peers.finalize, peers.finalize_unrolled]

    def permute(x):
        return kernels.permute(x, routing)

    def finalize(rows, weights):
        return kernels.finalize(rows, routing._replace(weights=weights))

    report("permute", partial(permute, x), permutes, (x, index_map, row_slots))
    report("swiglu", partial(kernels.swiglu, wide_rows), [peers.swiglu], (wide_rows,))
    report("finalize", partial(finalize, rows, weights), finalizes, (rows, index_map, weights))
    report("permute backward", backward_of(permute, rows, x), finalizes, (rows, index_map))
    report("swiglu backward", backward_of(kernels.swiglu, grad, wide_rows), [peers.swiglu_backward], (grad, wide_rows))
    inputs = x, rows, index_map, row_slots, weights
    report("finalize backward", backward_of(finalize, x, rows, weights), [peers.finalize_backward], inputs)

    x8, rows8, wide_rows8 = map(kernels.quantize, (x, rows, wide_rows))
    report("quantize", partial(kernels.quantize, rows), [peers.quantize], (rows,), lambda rows: rows)
    report(
        "FP8 permute",
        partial(kernels.permute_fp8, x8, routing),
        [partial(peers.permute_fp8, permute=form) for form in permutes],
        (*x8, index_map, row_slots),
        lambda data, scales, *maps: peers.permute(peers.dequantize(data, scales), *maps),
    )
    report(
        "FP8 swiglu",
        partial(kernels.swiglu_fp8, wide_rows8),
        [peers.swiglu_fp8, peers.swiglu_fp8_by_blocks],
        wide_rows8,
        lambda data, scales: peers.swiglu(peers.dequantize(data, scales)),
    )
    report(
        "FP8 finalize",
        partial(kernels.finalize_fp8, rows8, routing),
        [peers.finalize_fp8, peers.finalize_fp8_by_blocks],
        (*rows8, index_map, weights),
        lambda data, scales, *rest: peers.finalize(peers.dequantize(data, scales), *rest),
    )


def measure_layer(shape):
    tokens, hidden, inner, experts, top_k = SHAPES[shape]
    torch.compiler.reset()
    # In bf16, logits tie, and the contenders would choose different experts.
    x = randn(tokens, hidden)
    logits = torch.randn(tokens, experts, device="cuda")
    grad = randn(tokens, hidden)
    gate_up = randn(experts, 2 * inner, hidden, std=hidden**-0.5)
    down = randn(experts, hidden, inner, std=inner**-0.5)
    inputs = [tensor.requires_grad_() for tensor in (x, logits, gate_up, down)]

    def step(layer, path="hopper", inputs=inputs):
        with kernels.limit_path(path):
            out = layer(*inputs, top_k)
            return out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))

    forms = {
        "flexor": (kernels.moe,),
        "flexor, cuda path": (kernels.moe, "cuda"),
        "flexor, recompute=0.14": (partial(kernels.moe, recompute=0.14),),
        "flexor, recompute=True": (partial(kernels.moe, recompute=True),),
        "eager grouped_mm": (peers.layer,),
        "compiled": (torch.compile(peers.layer, dynamic=False),),
        "compiled, own backward": (torch.compile(peers.layer_with_own_backward, dynamic=False),),
    }
    errors = dict.fromkeys(forms, float("nan"))
    if 16 * (gate_up.nbytes + down.nbytes) < torch.cuda.get_device_properties().total_memory:  # room for float64
        exact = step(peers.layer_by_loop, inputs=[tensor.detach().double().requires_grad_() for tensor in inputs])
        errors = {name: max(map(relative_error, step(*form), exact)) for name, form in forms.items()}
        del exact
    flops = 18 * tokens * top_k * hidden * inner
    seconds = sustained_seconds({name: partial(step, *form) for name, form in forms.items()})

    print(f"\n{shape + ' layer, both passes':30}{'error':>9}{'ms':>8}{'TFLOP/s':>9}{'over flexor':>13}{'MiB kept':>10}")
    for name, form in forms.items():
        print(
            f"{name:30}{errors[name]:9.1e}{seconds[name] * 1e3:8.2f}{flops / seconds[name] / 1e12:9.0f}"
            f"{seconds[name] / seconds['flexor']:12.2f}x{bytes_kept(inputs, top_k, *form) / 2**20:10.0f}"
        )


def bytes_kept(inputs, top_k, layer, path="hopper"):
    """What the forward pass leaves allocated for the backward pass, beyond its inputs and its result."""
    before = torch.cuda.memory_allocated()
    with kernels.limit_path(path):
        out = layer(*inputs, top_k)
    return torch.cuda.memory_allocated() - before - out.nbytes


def backward_of(op, grad, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return partial(torch.autograd.grad, op(*inputs), inputs, grad, retain_graph=True)


def randn(*shape, std=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def to_float64(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


if __name__ == "__main__":
    main()
