"""The mixture-of-experts layer as a module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ._arguments import autocast, check, check_count, check_share, refuse_mixed_types
from ._experts import Precision, apply_experts, check_precision
from ._form import SWIGLU, ExpertForm, check_form
from ._routing import Routing, Score, check_rule, route, scores_of, sort_slots


class MoE(nn.Module):
    """A linear router and ``experts`` gated experts, of which each token uses ``top_k``.

    The routing options are those of :func:`route`. With ``selection_bias``, the layer has a buffer of that name, zero
    at first, which is passed as its ``bias``: load it from a checkpoint, or adjust it to balance the load. It stays
    in float32 when the module is cast, since 16 bits would round such adjustments away.

    ``form``, ``precision`` and ``recompute`` are those of :func:`apply_experts`. With ``expert_bias``, the layer has
    the parameters ``gate_up_bias`` and ``down_bias``.
    """

    selection_bias: Tensor | None
    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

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
        form: ExpertForm = SWIGLU,
        expert_bias: bool = False,
        precision: Precision = None,
        recompute: float = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("inner", inner), ("experts", experts)):
            check_count(name, size, 1 << 20)
        check_share("recompute", recompute)
        check_form(form)
        check_precision(precision)
        self.form = form
        self.precision = precision
        self.recompute = recompute
        #: Set where ranks divide the experts. It takes a function that runs this rank's, and that function's arguments.
        self.dispatcher: Callable[..., Tensor] | None = None
        self.top_groups = check_rule(experts, top_k, score, scale, groups, top_groups)
        self.top_k = top_k
        self.score = score
        self.renormalize = renormalize
        self.scale = scale
        self.groups = groups
        self.router = nn.Linear(hidden, experts, bias=False, device=device, dtype=dtype)

        def stacked(*shape: int) -> nn.Parameter:
            shape = shape[::-1] if form.transposed else shape
            return nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))

        self.gate_up = stacked(2 * inner, hidden)
        self.down = stacked(hidden, inner)
        self.register_parameter("gate_up_bias", stacked(2 * inner) if expert_bias else None)
        self.register_parameter("down_bias", stacked(hidden) if expert_bias else None)
        bias = torch.empty(experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert's matrices and biases as ``nn.Linear`` would."""
        _, hidden, inner = self._sizes()
        pairs = (self.gate_up, hidden), (self.down, inner), (self.gate_up_bias, hidden), (self.down_bias, inner)
        for parameter, inputs in pairs:
            if parameter is not None:
                nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5)
        if self.selection_bias is not None:
            nn.init.zeros_(self.selection_bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the result for ``x`` [..., hidden], and the load-balancing loss to add to the model's.

        That loss is the Switch Transformer's: over the experts, the sum of each one's share of the slots times its
        mean share of the scores, times their number. It is 1 when the load is even.
        """
        experts, hidden, _ = self._sizes()
        leading = tuple(x.shape[:-1]) if isinstance(x, Tensor) else ()
        check("x", x, (*leading, hidden), beside=self.down)
        dtype = self.down.dtype
        if x.dtype != dtype and autocast(x.new_empty(0)).dtype != autocast(x.new_empty(0, dtype=dtype)).dtype:
            refuse_mixed_types(f"`x` has dtype {x.dtype} and the layer {dtype}", self.down, x)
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
        if self.dispatcher is None:
            return self._run(tokens, routing).view(x.shape), loss
        out = self.dispatcher(self._run_chosen, autocast(tokens), routing.experts, routing.weights)
        # The layer is then a unit of FSDP2, whose hook on a view would be lost if the caller changed it in place.
        return out.view(x.shape).clone(), loss

    def extra_repr(self) -> str:
        experts, hidden, inner = self._sizes()
        text = f"hidden={hidden}, inner={inner}, experts={experts}, top_k={self.top_k}, score={self.score!r}"
        text += "" if self.form == SWIGLU else f", form={self.form}"
        text += "" if self.down_bias is None else ", expert_bias=True"
        return text + ("" if self.precision is None else f", precision={self.precision!r}")

    def _sizes(self) -> tuple[int, int, int]:
        """The number of experts, ``hidden`` and ``inner``."""
        experts, rows, columns = self.down.shape
        return (experts, columns, rows) if self.form.transposed else (experts, rows, columns)

    def _run_chosen(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return self._run(tokens, sort_slots(weights, experts, len(self.down)))

    def _run(self, tokens: Tensor, routing: Routing) -> Tensor:
        return apply_experts(
            tokens,
            routing,
            self.gate_up,
            self.down,
            form=self.form,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            precision=self.precision,
            recompute=self.recompute,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.selection_bias is not None and self.selection_bias.dtype != before.dtype:
            self.selection_bias = before.to(self.selection_bias.device)
        return self
