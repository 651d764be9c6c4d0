"""What Flexor runs inside the user's interpreter, before the script: standard library only, Python 3.9 and up.

The executable carries this package, so the user's image does not need it.
"""

from __future__ import annotations

import os
import sys

ROOT = os.path.dirname(os.path.dirname(__file__))


def enter() -> None:
    """Set this process up as a launcher, a standby or a worker. On return, the interpreter runs the script."""
    _run_shadowed_sitecustomize()
    sys.path.append(os.path.join(os.path.dirname(ROOT), "site-packages"))  # `flexor`, for an image that lacks it.
    if "FLEXOR_INIT_DIR" in os.environ:
        from . import launcher

        launcher.intercept()
    elif "FLEXOR_STANDBY_PLAN" in os.environ:
        try:
            from . import standby

            standby.serve()
        except BaseException:  # `site` would go on to run the script, which has no rank here.
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    elif "FLEXOR_WORKER_CHANNEL" in os.environ:
        from . import hooks

        hooks.install()
        hooks.start()


def _run_shadowed_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    # In a pod, both the first process and `flexor run` put a copy of the shim on the path.
    after_us = sys.path[sys.path.index(ROOT) + 1 :] if ROOT in sys.path else []
    others = [entry for entry in after_us if not os.path.isdir(os.path.join(entry, __name__))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is None or spec.loader is None:
        return
    from importlib.util import module_from_spec

    module = module_from_spec(spec)
    sys.modules["sitecustomize"] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # As the `site` module treats it.
        print(f"Error in sitecustomize: {type(error).__name__}: {error}", file=sys.stderr)
