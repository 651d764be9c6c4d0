"""Turns a launcher's call of PyTorch's own torchrun into `flexor run`.

The links that the pod's first process puts on PATH catch most calls. This catches
`python -m torch.distributed.run`, and the torchrun of an environment that was activated later and so comes first.
"""

from __future__ import annotations

import os
import sys

from . import command_line

SCRIPTS = ("torchrun", "dlrover-run")
MODULES = {
    "torch.distributed.run": [],
    "torch.distributed.launch": ["--pass-local-rank"],
    "dlrover.trainer.torch.elastic_run": [],
}


def intercept() -> None:
    """Replace this process if it is about to run torchrun, keeping its interpreter for the workers."""
    is_script = bool(sys.argv) and os.path.basename(sys.argv[0]) in SCRIPTS
    flags = [] if is_script else MODULES.get(command_line.argument_of("-m") or "")
    if flags is not None:
        flexor = os.path.join(os.environ["FLEXOR_INIT_DIR"], "bin", "flexor")
        os.environ.setdefault("PYTHON_EXEC", sys.executable)
        os.execv(flexor, [flexor, "run", *flags, *sys.argv[1:]])
