"""`auto_accelerate`: finds the job's strategy or searches for one, and applies it."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import strategy as strategies
from .. import world
from ..strategy import Document
from ._apply import apply
from ._checks import check_arguments
from ._sharding import MakeOptimizer
from ._weights import InitWeights

Path = str | os.PathLike[str]


def auto_accelerate(
    model: nn.Module,
    make_optimizer: MakeOptimizer,
    load_strategy: Path | Document | None = None,
    *,
    save_strategy_to_file: Path | None = None,
    checkpoint: Path | None = None,
    loss_of: Callable[[Any, Any], Any] | None = None,
    sample_batch: Any = None,
    init_weights: InitWeights | None = None,
    find_unused_parameters: bool = False,
) -> tuple[nn.Module, Optimizer]:
    """Distribute a model over the ranks, and return the module to call and its optimizer. Call it on all ranks.

    The strategy is the job's, else `load_strategy`, else the latest checkpoint's, else the fastest in dry runs.

    Args:
        model: A plain module, which is changed in place. It may be on the CPU, on its device or on the meta device.
        make_optimizer: Takes the list of this rank's parameters.
        load_strategy: A YAML or JSON file, or what one holds as a dict.
        save_strategy_to_file: Where rank 0 writes the strategy, with all its alternatives.
        checkpoint: Where a resumed job's strategy is stored. The default is the job's `spec.checkpoint.path`.
        loss_of: For dry runs: takes the model and a batch, as in `step.run`.
        sample_batch: For dry runs: one micro-batch.
        init_weights: Initialises one module of a model on the meta device, as a function for `Module.apply` does.
        find_unused_parameters: DDP's argument, for a model whose passes leave parameters out.

    Raises:
        StrategyError: The strategy is malformed, or does not fit the round or the model.
    """
    check_arguments(model, make_optimizer)
    rank = world.init().rank
    options: dict[str, Any] = {"init_weights": init_weights, "find_unused_parameters": find_unused_parameters}
    strategy = strategies.current(load_strategy, checkpoint)
    if strategy is None:
        from .search import choose

        strategy = strategies.adopt(
            choose(model, make_optimizer, loss_of=loss_of, sample_batch=sample_batch, **options)
        )
    result = apply(model, make_optimizer, strategy, **options)
    if save_strategy_to_file is not None and rank == 0:
        strategies.write(strategy.document, save_strategy_to_file)
    return result
