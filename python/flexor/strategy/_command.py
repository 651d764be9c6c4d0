"""Calls `flexor strategy` to read and fit strategies, so that the rules are implemented only once, in Rust."""

import json
import os
import subprocess
import warnings
from typing import Any

from ..runtime.executable import find_executable
from ._types import Document, Mesh, Pool, Strategy, StrategyError

Named = str | os.PathLike[str] | Document
#: One of `fitted` and `error`, or neither for a checkpoint path with no strategy. See `crates/cli/src/strategy.rs`.
Answer = dict[str, Any]

_TIMEOUT_S = 120


def resolve(named: Named, ranks: int, per_pod: int) -> Answer:
    """Fit a file or a dict. `ranks` and `per_pod` are used only if no agent has described the round."""
    if isinstance(named, dict):
        return _answer(ranks, per_pod, "-", text=_as_json(named))
    if not isinstance(named, str | os.PathLike):
        raise TypeError(f"a strategy is the path of a YAML or JSON file, or a dict, and not a {type(named).__name__}")
    return _answer(ranks, per_pod, "--", os.path.expanduser(named))


def resolve_stored(path: str, ranks: int, per_pod: int) -> Answer:
    return _answer(ranks, per_pod, f"--checkpoint={path}")


def as_yaml(document: Document) -> str:
    return _run("show", "-", text=_as_json(document))


def parse(fitted: dict[str, Any]) -> Strategy:
    def mesh(given: dict[str, int] | None) -> Mesh | None:
        return Mesh(**given) if given else None

    return Strategy(
        mesh=mesh(fitted["mesh"]),
        sharding=fitted["sharding"],
        precision=fitted["precision"],
        activation_checkpointing=fitted["activationCheckpointing"],
        compile=fitted["compile"],
        kernels=tuple(fitted["kernels"]),
        layers=fitted["layers"],
        layer_split=tuple(fitted["layerSplit"] or ()) or None,
        pools=tuple(Pool(it["name"], it["firstRank"], it["ranks"], mesh(it["mesh"])) for it in fitted["pools"]),
        document=fitted["document"],
    )


def _answer(ranks: int, per_pod: int, *origin: str, text: str = "") -> Answer:
    size = f"--pods={ranks // per_pod}", f"--processes={per_pod}"
    try:
        answer: Answer = json.loads(_run("resolve", *size, *origin, text=text))
    except StrategyError as error:  # Return the error: other ranks may be waiting for this rank's answer.
        return {"error": str(error)}
    return answer


def _as_json(document: Document) -> str:
    return json.dumps(document, default=repr)


def _run(*arguments: str, text: str) -> str:
    if (executable := find_executable()) is None:
        raise StrategyError("strategies need the `flexor` executable: put it on PATH, or start with `flexor run`")
    command = [executable, "strategy", *arguments]
    try:
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise StrategyError(f"the strategy could not be read within {_TIMEOUT_S} s: check its storage") from None
    if result.returncode:
        raise StrategyError(result.stderr.strip().removeprefix("flexor: error: "))
    for line in result.stderr.splitlines():
        warnings.warn(line.removeprefix("flexor: warning: "), stacklevel=2)
    return result.stdout
