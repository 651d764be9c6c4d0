"""The library without a GPU: on a stream that only compiles, it checks each launch and builds each kernel."""

import itertools
import pathlib
import shutil
import subprocess
import sys

import pytest
import torch
from flexor import kernels
from flexor.kernels import _library, _paths
from flexor.kernels._form import encode
from flexor.kernels._fp8_products import new_weight_panels

from .conftest import Target
from .test_forms import form_inputs, run
from .test_layer import layer_inputs
from .test_pytorch import every_op, step

CRATE = pathlib.Path(__file__).parents[2] / "crates/kernels"
HOPPER_ONLY = {path.stem for name in ("grouped_*", "*_panels", "attention*") for path in CRATE.glob(f"cuda/{name}.cu")}


def compile_for(capability, monkeypatch):
    monkeypatch.setattr(_paths, "capability_of", lambda device: divmod(capability, 10))
    monkeypatch.setattr(_library, "stream_of", lambda tensor: (0, -1, capability))


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory: pytest.TempPathFactory) -> pathlib.Path:
    """Kernels that an earlier test has compiled and checked for remarks."""
    return tmp_path_factory.mktemp("kernels")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("capability", "architecture"), [(80, "sm_80"), (90, "sm_90a"), (100, "sm_100")])
def test_every_kernel_compiles_without_remarks(
    capability, architecture, dtype, monkeypatch, tmp_path, shared_cache, capfd, any_size
):
    compile_for(capability, monkeypatch)
    monkeypatch.setenv("FLEXOR_KERNEL_CACHE", str(tmp_path))
    # Nothing runs, so the offsets that PyTorch's share of the layer would read are never written.
    monkeypatch.setattr(kernels._products.TorchProducts, "spans", lambda self: [slice(0)] * (len(self.offsets) - 1))
    cpu = Target("cpu", "cuda")

    step(every_op, layer_inputs(cpu, 20, 256, 16, 4, dtype))
    if capability == 90:
        # The second case needs the kernels that the first fuses. In one type, the first also gathers its tokens.
        monkeypatch.setattr(kernels._fp8_products, "_GATHERED_TOP_K", 2 if dtype == torch.bfloat16 else 3)
        for hidden, inner, recompute in ((128, 128, False), (16, 64, True)):
            inputs = layer_inputs(cpu, 20, hidden, inner, 4, dtype)
            kernels.moe(*inputs, 2, precision="fp8", recompute=recompute).sum().backward()
    kernels.route(cpu.randn(4, 256, dtype=torch.float32), 8, groups=8, top_groups=4)
    kernels.swiglu(cpu.randn(4, 6, dtype=dtype))
    for dim, causal in itertools.product([64, 128], [False, True]):
        q = cpu.randn(1, 4, 1, dim, dtype=dtype).requires_grad_()
        kernels.attention(q, q, q, causal, torch.ones(1, 4, dtype=torch.bool)).sum().backward()
        kernels.attention(*[q.detach()[:, :1]] * 3)
    # Each of the rest is compiled in one type with a causal mask, and in the other without.
    torch.use_deterministic_algorithms(False)
    for dim, value_dim in kernels._attention_op.HEAD_SIZES:
        q = cpu.randn(1, 4, 1, dim, dtype=dtype).requires_grad_()
        kernels.attention(q, q, q[..., :value_dim], dtype == torch.bfloat16).sum().backward()

    expected = {source.stem for source in CRATE.glob("cuda/*.cu")} - (set() if capability == 90 else HOPPER_ONLY)
    assert {entry.name.split("-")[0] for entry in tmp_path.glob(f"*-{architecture}-*")} == expected
    assert capfd.readouterr().err == ""
    shutil.copytree(tmp_path, shared_cache, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("capability", "name", "precision"),
    [(80, "gpt-oss", None), (80, "geglu", None), (90, "gpt-oss", None), (90, "gpt-oss", "fp8")],
)
def test_the_library_accepts_each_launch_of_other_experts(
    capability, name, precision, monkeypatch, shared_cache, capfd
):
    compile_for(capability, monkeypatch)
    monkeypatch.setenv("FLEXOR_KERNEL_CACHE", str(shared_cache))
    monkeypatch.setattr(kernels._routing, "choose", lambda *_, **__: "torch")  # PyTorch's share reads the maps
    cpu = Target("cpu", "hopper" if capability == 90 else "cuda")
    for shape, recompute in itertools.product([(90, 72, 24, 4), (9, 50, 21, 4), (0, 8, 8, 4)], [0, 0.5]):
        run(name, form_inputs(cpu, name, *shape), precision=precision, recompute=recompute).sum().backward()
        cpu.assert_ran("moe", "moe_backward", best="hopper")
    assert capfd.readouterr().err == ""


def test_a_missing_nvrtc_warns_and_runs_as_pytorch(monkeypatch, tmp_path):
    """In a process of its own, since NVRTC stays loaded."""
    monkeypatch.setenv("FLEXOR_NVRTC", str(tmp_path / "missing.so"))
    script = """if True:
        import torch
        from flexor import kernels
        kernels._paths.capability_of = lambda device: (9, 0)
        assert abs(kernels.swiglu(torch.ones(1, 2).bfloat16()).item() - 0.731) < 0.002
        print(*kernels.last_path("swiglu"))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.startswith("torch NVRTC is missing"), result.stderr
    assert "missing.so" in result.stdout
    assert "runs as plain PyTorch" in result.stderr


def test_a_card_that_nvrtc_does_not_know_warns_and_runs_as_pytorch(monkeypatch):
    compile_for(990, monkeypatch)
    monkeypatch.setattr(_paths, "_missing_tools", _paths._missing_tools.__wrapped__)
    with pytest.warns(UserWarning, match="too old"):
        assert kernels.swiglu(torch.ones(1, 2).bfloat16()).item() == pytest.approx(0.731, abs=0.002)
    assert kernels.last_path("swiglu").name == "torch"
    assert "sm_990" in kernels.last_path("swiglu").reason


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_nvrtc_is_accepted_for_each_card_that_it_knows(capability, monkeypatch, tmp_path):
    monkeypatch.setenv("FLEXOR_KERNEL_CACHE", str(tmp_path))
    assert _library.compile_error(capability) is None
    assert len(list(tmp_path.glob("swiglu-sm_{}{}*".format(*capability)))) == 1


def test_a_refused_trial_is_not_blamed_on_nvrtc(monkeypatch):
    monkeypatch.setitem(_library._DTYPES, torch.bfloat16, 99)
    with pytest.raises(RuntimeError, match="`x` has the unknown code 99"):
        _library.compile_error((9, 0))


def test_the_library_names_a_bad_argument(monkeypatch):
    compile_for(90, monkeypatch)
    x = torch.ones(4, 16).half()
    with pytest.raises(ValueError, match=r"`out` has shape \[4, 16\], and must have \[4, 8\]"):
        _library.launch("swiglu", x, None, True, x)
    with pytest.raises(ValueError, match="`out` is null"):
        _library.launch("swiglu", x, None, True, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stack": torch.empty(2, 256, 128)}, "`stack` has type f32"),
        ({"stack": torch.empty(1, 256, 128).half()}, "`stack` has 1 matrices"),
        ({"stack": torch.empty(2, 256, 136).half()}, "`weights` has shape"),
        ({"stack": None}, "`for_backward` is given without"),
        ({"row_weights": None}, "`activation` and `row_weights` go together"),
        ({"scratch": torch.empty(1).int()}, "`scratch` has shape"),
        ({"form": encode(kernels.ExpertForm(interleaved=True))}, "`form` is interleaved"),
        ({"activation": new_weight_panels(torch.empty(1, 64, 256), True)}, "`activation` has shape"),
    ],
)
def test_the_fused_fp8_product_refuses_parts_that_do_not_fit(
    changes: dict[str, object], message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    compile_for(90, monkeypatch)
    stack = torch.empty(2, 256, 128).half()
    rows = new_weight_panels(torch.empty(1, 64, 128), True)
    arguments = {
        "x": rows,
        "row_slots": None,
        "top_k": 1,
        "stack": stack,
        "bias": None,
        "row_weights": torch.empty(64),
        "offsets": torch.empty(3).int(),
        "scratch": torch.empty(3).int(),
        "form": None,
        "weights": new_weight_panels(stack, True),
        "for_backward": new_weight_panels(stack.mT, True),
        "out": torch.empty(64, 256).half(),
        "activation": rows,
    }
    with pytest.raises(ValueError, match=message):
        _library.launch("grouped_forward_fp8", *(arguments | changes).values())


def test_a_c_program_can_use_the_header(tmp_path):
    source = tmp_path / "main.c"
    program = tmp_path / "main"
    source.write_text(r"""
        #include <stdio.h>
        #include "flexor_kernels.h"
        int main(void) {
          FlexorStream stream = {.device = -1, .capability = 90};
          FlexorTensor x = {.address = 256, .device = -1, .dtype = FLEXOR_F16, .rank = 2, {4, 7}, {7, 1}};
          int status = flexor_swiglu(&stream, &x, NULL, 1, &x);
          printf("%d %s", status, flexor_last_error());
        }
    """)
    subprocess.run(
        ["cc", "-Wall", "-Werror", f"-I{CRATE}/include", source, _library.LIBRARY, "-o", program], check=True
    )
    assert subprocess.check_output(program, text=True).startswith("1 `x` has 7 columns")
