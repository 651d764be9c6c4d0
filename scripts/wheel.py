"""Hatch's hook. It builds the executable and the kernels' library, and puts both in the wheel."""

import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "python/flexor/kernels/libflexor_kernels.so"
#: kubectl finds its plugins by name.
PLUGIN = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/flexor" "$@"\n'


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # `make setup` builds them.
            return
        if platform.system() != "Linux" or not (shutil.which("cargo") and shutil.which("make")):
            raise RuntimeError("building Flexor needs Linux, make, a C compiler and Rust 1.95: get that with rustup")
        root = Path(self.root)
        subprocess.run(["make", "executable", "kernels"], cwd=root, check=True)
        (plugin := root / "dist" / "kubectl-flexor").write_text(PLUGIN)
        plugin.chmod(0o755)

        build_data["shared_scripts"] |= {"dist/flexor": "flexor", "dist/kubectl-flexor": "kubectl-flexor"}
        build_data["artifacts"].append(f"/{LIBRARY}")
        # The executable is static, so only the library needs a glibc.
        needed = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", (root / LIBRARY).read_bytes())))
        build_data |= {"pure_python": False, "tag": f"py3-none-manylinux_2_{max(needed, 17)}_{platform.machine()}"}
