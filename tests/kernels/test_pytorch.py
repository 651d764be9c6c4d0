"""The ops behave as PyTorch's own do."""

import threading

import pytest
import torch
from flexor import kernels
from torch.utils._python_dispatch import TorchDispatchMode

from .reference import assert_matches
from .test_layer import layer_inputs


def every_op(x, logits, gate_up, down):
    """Results with gradients, then results without."""
    routing = kernels.route(logits, 2, score="sigmoid", local_experts=range(1, 3), align=8)
    pieces = kernels.finalize(kernels.swiglu(kernels.permute(x, routing)), routing)
    quantized = kernels.finalize_fp8(kernels.swiglu_fp8(kernels.permute_fp8(kernels.quantize(x), routing)), routing)
    scales = kernels.convert_scales(routing.experts.flatten().byte(), x.shape[0], 2, "linear", "r128c4")
    return [kernels.moe(x, logits, gate_up, down, 2), pieces], [kernels.dequantize(quantized), scales]


def step(function, inputs):
    smooth, rest = function(*inputs)
    return [*smooth, *rest, *torch.autograd.grad(smooth, inputs, [out.detach() for out in smooth])]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "flexor":
            self.arguments.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def opcheck_calls(calls, differentiable):
    for op, arguments in calls.arguments.items():
        grad = op.name().removeprefix("flexor::") in differentiable
        fresh = [
            value.detach().requires_grad_(grad and value.is_floating_point()) if torch.is_tensor(value) else value
            for value in arguments
        ]
        # The schema test compares its inputs by arithmetic that PyTorch lacks for FP8.
        has_fp8 = any(getattr(value, "dtype", None) == torch.float8_e4m3fn for value in fresh)
        tests = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(op, fresh, test_utils=tests[has_fp8:])


def test_every_op_passes_opcheck(target):
    with Calls() as calls:
        step(every_op, layer_inputs(target, 20, 256, 16, 4))
    assert len(calls.arguments) == 16
    opcheck_calls(calls, {"select_experts", "permute", "swiglu", "finalize", "experts"})


def test_one_compiled_graph_serves_any_number_of_tokens(target):
    torch.compiler.reset()
    backend = "inductor" if target.path == "hopper" else "aot_eager"
    compiled = torch.compile(every_op, fullgraph=True, backend=backend)
    for tokens in (20, 33, 47):  # the second size makes it dynamic
        inputs = layer_inputs(target, tokens, 256, 16, 4)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 47 else "default"):
            assert_same(step(compiled, inputs), step(every_op, inputs))


@pytest.mark.parametrize("recompute", [False, 0.4, True])
def test_the_module_compiles_under_autocast(target, recompute):
    torch.compiler.reset()
    layer = kernels.MoE(32, 16, 4, 2, recompute=recompute, device=target.device)
    x = target.randn(3, 10, 32, dtype=torch.float32)
    results = []
    for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        with torch.autocast(target.device, torch.float16):
            out, balance = function(x)
        results.append([out, *torch.autograd.grad(out.sum() + balance, list(layer.parameters()))])
    assert out.dtype == torch.float16
    assert_same(*results)


def test_a_layer_that_recomputes_some_rows_passes_opcheck(target):
    with Calls() as calls:
        kernels.moe(*layer_inputs(target, 200, 64, 16, 4), 2, recompute=0.4)
    calls.arguments = {op: values for op, values in calls.arguments.items() if op.name() == "flexor::experts"}
    assert calls.arguments
    opcheck_calls(calls, {"experts"})


def test_the_layer_can_be_checkpointed(target):
    inputs = layer_inputs(target, 50, 64, 32, 4)
    out = torch.utils.checkpoint.checkpoint(kernels.moe, *inputs, 2, use_reentrant=False)
    assert_same(torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(kernels.moe(*inputs, 2).sum(), inputs))


@pytest.mark.graph
def test_a_cuda_graph_follows_new_routes(gpu):
    """Capture also fails on any wait for the device, or any launch on another stream."""
    inputs = layer_inputs(gpu, 300, 256, 64, 4)
    fresh = layer_inputs(gpu, 300, 256, 64, 4)
    expected = step(every_op, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(every_op, inputs)
    for old, new in zip(inputs, fresh, strict=True):
        old.data.copy_(new)
    graph.replay()
    assert_same(results, expected)


def test_ops_queue_behind_a_side_stream(gpu):
    inputs = layer_inputs(gpu, 300, 256, 64, 4)
    expected = step(every_op, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(tensor) for tensor in inputs]
        torch.cuda._sleep(10**8)
        results = step(
            every_op, [to.copy_(tensor.detach()).requires_grad_() for to, tensor in zip(late, inputs, strict=True)]
        )
    torch.cuda.synchronize()
    assert_same(results, expected)


def test_a_thread_without_a_context_can_launch(gpu):
    x = gpu.randn(8, 64)
    results = []
    out = torch.empty_like(x[:, :32].contiguous())
    thread = threading.Thread(target=lambda: results.append(kernels._library.launch("swiglu", x, None, True, out)))
    thread.start()
    thread.join()
    assert results == [None]
    assert_same(out, kernels.swiglu(x))


def test_float32_runs_as_pytorch_and_says_why(target):
    x = target.randn(4, 16, dtype=torch.float32)
    assert_matches(kernels.swiglu(x), torch.nn.functional.silu(x[:, :8].double()) * x[:, 8:])
    name, reason = kernels.last_path("swiglu")
    assert name == "torch"
    assert ("cpu" if target.device == "cpu" else "float32") in reason


def test_a_missing_library_warns_and_runs_as_pytorch(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels._paths, "capability_of", lambda device: (9, 0))
    monkeypatch.setattr(kernels._library, "LIBRARY", tmp_path / "missing.so")
    monkeypatch.setattr(kernels._library, "load", kernels._library.load.__wrapped__)
    monkeypatch.setattr(kernels._paths, "_missing_tools", kernels._paths._missing_tools.__wrapped__)
    with pytest.warns(UserWarning, match="make kernels"):
        assert kernels.swiglu(torch.ones(1, 2).bfloat16()).item() == pytest.approx(0.731, abs=0.002)
    assert "missing.so" in kernels.last_path("swiglu").reason
