"""Gloo groups that connect only the ranks that talk to each other."""

import contextlib
import os
from collections.abc import Iterator

_LAZY = "TORCH_GLOO_LAZY_INIT"


@contextlib.contextmanager
def lazy_connections() -> Iterator[None]:
    """A group that is made inside opens each socket at its first use, and not one to every rank at once.

    The variable is set only meanwhile, so the script's own groups are as they would be without Flexor.
    """
    if _LAZY in os.environ:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]
