"""How this interpreter was started. While `site` runs, `sys.argv[0]` is still `-m` or `-c` for those forms."""

from __future__ import annotations

import os
import sys


def argument_of(option: str) -> str | None:
    """The module after `-m` or the code after `-c`, if that is the form that was used."""
    if sys.argv[:1] != [option]:
        return None
    word = _words()[-len(sys.argv)]
    return word.partition(option[1])[2] if word.startswith("-") else word


def first_path_entry() -> str | None:
    """The folder that the interpreter is about to put at the front of `sys.path`."""
    if getattr(sys.flags, "safe_path", False):
        return None
    if sys.argv[0] in ("-m", "-c"):
        return os.getcwd()
    script = os.path.realpath(sys.argv[0])
    return script if os.path.isdir(script) else os.path.dirname(script)


def with_local_rank(arguments: list[str], local_rank: str) -> list[str]:
    """Expand torchrun's one macro."""
    return [argument.replace("${local_rank}", local_rank) for argument in arguments]


def _words() -> list[str]:
    """The whole command line, with the interpreter's own options."""
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
