"""`pip install`, as a user would. The git URL builds everything anew, so `make test-wheel` runs these."""

import os
import shutil
import site
import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_away_from_the_checkout_runs_the_gpt_and_has_the_kernels(source, tmp_path):
    def run(*command):
        env = {**os.environ, "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
        result = subprocess.run(list(map(str, command)), cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "venv", "env")
    # PyTorch is borrowed, and not this environment's Flexor: a path's own .pth files are not read.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    if source == "wheel":
        run("make", "-C", ROOT, "wheel")
    run(
        "pip",
        "install",
        max(ROOT.glob("dist/*.whl"), key=os.path.getmtime) if source == "wheel" else f"git+file://{ROOT}",
        "--ignore-installed",
    )

    shutil.copytree(ROOT / "examples" / "gpt", tmp_path / "gpt")
    assert "step 10 " in run("flexor", "run", "--nproc-per-node=2", "gpt/train_loop.py", "--steps=10")
    assert run("kubectl-flexor", "--version") == run("flexor", "--version")
    library = run("python", "-c", "from flexor.kernels import _library; print(_library.load()._name)")
    assert library.startswith(str(packages))
