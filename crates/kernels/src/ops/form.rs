//! What an expert computes between its two products, and how its weights are laid out.

use crate::Result;
use crate::error::require;
use crate::kernel::Kernel;

/// An expert's activation is `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`. Kernels are compiled for
/// each form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertForm {
    /// `f`.
    pub activation: Activation,
    /// Makes SiLU `g * sigmoid(alpha * g)`. The other activations need 1.
    pub alpha: f32,
    /// Above zero, and infinite for no clamp. A value at the limit has a gradient.
    pub limit: f32,
    /// Added to the clamped `up`.
    pub up_offset: f32,
    /// Gates and ups alternate in the weights, the bias and the preactivation. Otherwise all gates come first.
    pub interleaved: bool,
    /// Each matrix is `[inputs, outputs]`. Otherwise it is `[outputs, inputs]`.
    pub transposed: bool,
}

/// The function of an expert's gate. The numbers are those of the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `g * sigmoid(alpha * g)`.
    Silu = 0,
    /// GELU.
    Gelu = 1,
    /// GELU's approximation by tanh.
    GeluTanh = 2,
}

impl Activation {
    pub(crate) const ALL: [Self; 3] = [Self::Silu, Self::Gelu, Self::GeluTanh];
}

impl ExpertForm {
    /// `up * silu(gate)`, with the gates first.
    pub const SWIGLU: Self = Self {
        activation: Activation::Silu,
        alpha: 1.0,
        limit: f32::INFINITY,
        up_offset: 0.0,
        interleaved: false,
        transposed: false,
    };

    /// The variant of a kernel that includes `swiglu.cuh`.
    pub(super) fn apply(self, kernel: Kernel) -> Result<Kernel> {
        let Self { activation, alpha, limit, up_offset, interleaved, transposed } = self;
        require!(alpha.is_finite(), "form", "has an alpha of {alpha}, which must be finite");
        require!(alpha == 1.0 || activation == Activation::Silu, "form", "has an alpha, which only SiLU takes");
        let is_positive = limit > 0.0; // which a NaN is not
        require!(is_positive, "form", "has a limit of {limit}, which must be above 0");
        require!(up_offset.is_finite(), "form", "has an up_offset of {up_offset}, which must be finite");
        if self == (Self { transposed, ..Self::SWIGLU }) {
            return Ok(kernel);
        }
        let literal = |value: f32| format!("({value:e}f)");
        Ok(kernel
            .define("GATE", ["SILU", "GELU", "GELU_TANH"][activation as usize])
            .define("ALPHA", literal(alpha))
            .define("LIMIT", literal(if limit.is_finite() { limit } else { 0.0 }))
            .define("UP_OFFSET", literal(up_offset))
            .define("INTERLEAVED", interleaved))
    }

    /// The shape of the experts' matrices.
    pub(super) fn stack(self, experts: usize, outputs: usize, inputs: usize) -> [usize; 3] {
        if self.transposed { [experts, inputs, outputs] } else { [experts, outputs, inputs] }
    }
}
