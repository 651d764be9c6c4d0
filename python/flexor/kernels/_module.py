"""The mixture-of-experts layer as a module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ._arguments import autocast, check, check_count, check_share
from ._experts import apply_experts
from ._routing import Score, check_rule, route, scores_of


class MoE(nn.Module):
    """A linear router and ``experts`` SwiGLU experts, of which each token uses ``top_k``.

    The routing options are those of :func:`route`. With ``selection_bias``, the layer has a buffer of that name, zero
    at first, which is passed as its ``bias``: load it from a checkpoint, or adjust it to balance the load. It stays
    in float32 when the module is cast, since 16 bits would round such adjustments away. ``recompute`` is that of
    :func:`apply_experts`.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        inner: int,
        experts: int,
        top_k: int,
        *,
        score: Score = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        selection_bias: bool = False,
        recompute: float = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("inner", inner), ("experts", experts)):
            check_count(name, size, 1 << 20)
        check_share("recompute", recompute)
        self.recompute = recompute
        self.top_groups = check_rule(experts, top_k, score, scale, groups, top_groups)
        self.top_k, self.score, self.renormalize, self.scale, self.groups = top_k, score, renormalize, scale, groups
        self.router = nn.Linear(hidden, experts, bias=False, device=device, dtype=dtype)
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * inner, hidden, device=device, dtype=dtype))
        self.down = nn.Parameter(torch.empty(experts, hidden, inner, device=device, dtype=dtype))
        bias = torch.empty(experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert's matrices as ``nn.Linear`` would."""
        for weights in (self.gate_up, self.down):
            bound = weights.shape[2] ** -0.5
            nn.init.uniform_(weights, -bound, bound)
        if self.selection_bias is not None:
            nn.init.zeros_(self.selection_bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the result for ``x`` [..., hidden], and the load-balancing loss to add to the model's.

        That loss is the Switch Transformer's: over the experts, the sum of each one's share of the slots times its
        mean share of the scores, times their number. It is 1 when the load is even.
        """
        experts, hidden, _ = self.down.shape
        leading = tuple(x.shape[:-1]) if isinstance(x, Tensor) else ()
        check("x", x, (*leading, hidden), beside=self.down)
        if x.dtype != self.down.dtype and autocast(x.new_empty(0)).dtype != autocast(self.down.new_empty(0)).dtype:
            raise TypeError(f"`x` has dtype {x.dtype}: convert it to the layer's {self.down.dtype}, or use autocast")
        tokens = x.reshape(-1, hidden)
        logits = self.router(tokens)
        routing = route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            scale=self.scale,
            bias=self.selection_bias,
            groups=self.groups,
            top_groups=self.top_groups,
        )
        scores = scores_of(logits, self.score == "sigmoid")
        if self.score == "sigmoid":
            scores = nn.functional.normalize(scores, p=1, dim=1)
        count = max(tokens.shape[0], 1)
        loss = (scores.sum(0) / count * routing.counts).sum() * experts / (count * self.top_k)
        return apply_experts(tokens, routing, self.gate_up, self.down, recompute=self.recompute).view(x.shape), loss

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down.shape
        return f"hidden={hidden}, inner={inner}, experts={experts}, top_k={self.top_k}, score={self.score!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.selection_bias is not None and self.selection_bias.dtype != before.dtype:
            self.selection_bias = before.to(self.selection_bias.device)
        return self
