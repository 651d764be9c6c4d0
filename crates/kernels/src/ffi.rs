//! The C ABI: each function of [`ops`] as `flexor_NAME`. `include/flexor_kernels.h` is generated from this file.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::require;
use crate::ops::{self, Activation, ExpertForm, ScaleLayout};
use crate::tensor::MAX_RANK;
use crate::{Capability, DType, Error, Result, Stream, Tensor};

#[repr(C)]
pub struct FlexorStream {
    handle: *mut c_void,
    device: i32,
    capability: u32,
}

#[repr(C)]
pub struct FlexorTensor {
    address: u64,
    device: i32,
    dtype: i32,
    rank: i64,
    shape: [i64; MAX_RANK],
    strides: [i64; MAX_RANK],
}

#[repr(C)]
pub struct FlexorPanels {
    data: FlexorTensor,
    scales: FlexorTensor,
}

#[repr(C)]
pub struct FlexorExpertForm {
    activation: i32,
    alpha: f32,
    limit: f32,
    up_offset: f32,
    interleaved: i32,
    transposed: i32,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[unsafe(no_mangle)]
extern "C" fn flexor_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn flexor_load_nvrtc(path: *const c_char) -> c_int {
    status(|| {
        require!(!path.is_null(), "path", "is null");
        // SAFETY: the caller passes a C string.
        crate::load_nvrtc(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref())
    })
}

/// Runs `body`, keeps its error for `flexor_last_error`, and lets no panic cross into C.
fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    let (code, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error @ Error::Argument { .. })) => (1, error.to_string()),
        Ok(Err(error)) => (2, error.to_string()),
        Err(_) => (2, "flexor-kernels panicked, which is a bug: see the standard error stream".into()),
    };
    LAST_ERROR.set(CString::new(message.replace('\0', " ")).unwrap_or_default());
    code
}

/// Converts a parameter from C to Rust.
trait Parameter: Sized {
    type Raw;
    type Passed<'a>
    where
        Self: 'a;
    #[cfg(test)]
    const C_TYPE: &str;

    /// # Safety
    ///
    /// A pointer must be null, or point at a value that keeps the header's promises.
    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self>;
    fn pass(&self) -> Self::Passed<'_>;
}

type Required = Tensor<'static>;
type Optional = Option<Tensor<'static>>;

impl Parameter for Optional {
    type Raw = *const FlexorTensor;
    type Passed<'a> = Option<&'a Required>;
    #[cfg(test)]
    const C_TYPE: &str = "const FlexorOptionalTensor*";

    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let raw = unsafe { raw.read_unaligned() };
        let dtype = variant(name, raw.dtype.into(), &DType::ALL)?;
        require!((0..=MAX_RANK as i64).contains(&raw.rank), name, "has {} dimensions, and the most is 4", raw.rank);
        let rank = raw.rank as usize;
        let signs = raw.shape[..rank].iter().chain(&raw.strides[..rank]).all(|&value| value >= 0);
        require!(signs, name, "has a negative size or stride");
        let [shape, strides] = [raw.shape, raw.strides].map(|values| values.map(|value| value as usize));
        // SAFETY: the header asks for what `from_raw` does.
        unsafe { Tensor::from_raw(raw.address, raw.device, dtype, &shape[..rank], &strides[..rank]) }.map(Some)
    }

    fn pass(&self) -> Option<&Required> {
        self.as_ref()
    }
}

impl Parameter for Required {
    type Raw = *const FlexorTensor;
    type Passed<'a> = &'a Self;
    #[cfg(test)]
    const C_TYPE: &str = "const FlexorTensor*";

    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Optional::convert(name, raw) }?.ok_or_else(|| Error::Argument { name, problem: "is null".into() })
    }

    fn pass(&self) -> &Self {
        self
    }
}

type Panels = ops::Panels<'static>;
type OptionalPanels = Option<Panels>;

impl Parameter for OptionalPanels {
    type Raw = *const FlexorPanels;
    type Passed<'a> = Option<&'a Panels>;
    #[cfg(test)]
    const C_TYPE: &str = "const FlexorOptionalPanels*";

    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise, which covers both tensors.
        unsafe {
            let FlexorPanels { data, scales } = raw.read_unaligned();
            Ok(Some(Panels { data: Required::convert(name, &data)?, scales: Required::convert(name, &scales)? }))
        }
    }

    fn pass(&self) -> Option<&Panels> {
        self.as_ref()
    }
}

impl Parameter for Panels {
    type Raw = *const FlexorPanels;
    type Passed<'a> = &'a Self;
    #[cfg(test)]
    const C_TYPE: &str = "const FlexorPanels*";

    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { OptionalPanels::convert(name, raw) }?
            .ok_or_else(|| Error::Argument { name, problem: "is null".into() })
    }

    fn pass(&self) -> &Self {
        self
    }
}

impl Parameter for ExpertForm {
    type Raw = *const FlexorExpertForm;
    type Passed<'a> = Self;
    #[cfg(test)]
    const C_TYPE: &str = "const FlexorExpertForm*";

    unsafe fn convert(name: &'static str, raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Ok(Self::SWIGLU);
        }
        // SAFETY: the caller's promise.
        let raw = unsafe { raw.read_unaligned() };
        Ok(Self {
            activation: variant(name, raw.activation.into(), &Activation::ALL)?,
            alpha: raw.alpha,
            limit: raw.limit,
            up_offset: raw.up_offset,
            interleaved: raw.interleaved != 0,
            transposed: raw.transposed != 0,
        })
    }

    fn pass(&self) -> Self {
        *self
    }
}

macro_rules! scalars {
    ($($rust:ty: $raw:ty, $c:literal, |$name:pat_param, $value:ident| $convert:expr;)*) => {$(
        impl Parameter for $rust {
            type Raw = $raw;
            type Passed<'a> = Self;
            #[cfg(test)]
            const C_TYPE: &str = $c;

            unsafe fn convert($name: &'static str, $value: $raw) -> Result<Self> {
                $convert
            }

            fn pass(&self) -> Self {
                *self
            }
        }
    )*};
}

scalars! {
    bool: i64, "int64_t", |_, flag| Ok(flag != 0);
    f32: f64, "double", |_, value| Ok(value as f32);
    ScaleLayout: i64, "int64_t", |name, code| variant(name, code, &ScaleLayout::ALL);
    usize: i64, "int64_t", |name, size| {
        require!(size >= 0, name, "is {size}, and cannot be negative");
        Ok(size as usize)
    };
}

fn variant<T: Copy>(name: &'static str, code: i64, all: &[T]) -> Result<T> {
    require!((0..all.len() as i64).contains(&code), name, "has the unknown code {code}: see flexor_kernels.h");
    Ok(all[code as usize])
}

/// # Safety
///
/// As for [`Parameter::convert`].
unsafe fn stream(raw: *const FlexorStream) -> Result<Stream> {
    require!(!raw.is_null(), "stream", "is null");
    // SAFETY: the caller's promise.
    let FlexorStream { handle, device, capability } = unsafe { raw.read_unaligned() };
    if device == -1 {
        return Stream::compile_only(Capability(capability));
    }
    // SAFETY: the header asks for what `from_raw` does.
    let stream = unsafe { Stream::from_raw(device, handle) }?;
    if capability == 0 { Ok(stream) } else { stream.emulating(Capability(capability)) }
}

macro_rules! export {
    ($($op:ident($($name:ident: $type:ty),* $(,)?);)*) => {
        $(const _: () = {
            #[unsafe(export_name = concat!("flexor_", stringify!($op)))]
            unsafe extern "C" fn exported(raw: *const FlexorStream, $($name: <$type as Parameter>::Raw),*) -> c_int {
                // SAFETY: the caller keeps the header's promises.
                status(|| unsafe { ops::$op(&stream(raw)?, $(<$type>::convert(stringify!($name), $name)?.pass()),*) })
            }
        };)*

        #[cfg(test)]
        const SIGNATURES: &[(&str, &[(&str, &str)])] = &[$((stringify!($op), &[$((<$type>::C_TYPE, stringify!($name))),*])),*];
    };
}

export! {
    select_experts(
        logits: Required, bias: Optional, sigmoid: bool, renormalize: bool, scale: f32, groups: usize,
        top_groups: usize, weights: Required, chosen: Required,
    );
    select_experts_backward(
        grad_weights: Required, logits: Required, chosen: Required, sigmoid: bool, renormalize: bool, scale: f32,
        grad_logits: Required,
    );
    sort_slots(
        chosen: Required, first_local: usize, align: usize, scratch: Required, index_map: Required,
        row_slots: Required, offsets: Required, counts: Required,
    );
    permute(x: Required, index_map: Required, row_slots: Required, out: Required);
    gather_scales(scales: Required, index: Required, divisor: usize, out: Required);
    finalize(x: Required, index_map: Required, weights: Optional, out: Required);
    finalize_backward(
        grad: Required, x: Required, index_map: Required, row_slots: Required, weights: Required, grad_x: Required,
        grad_weights: Required,
    );
    swiglu(x: Required, row_weights: Optional, gate_first: bool, out: Required);
    swiglu_backward(grad: Required, x: Required, gate_first: bool, grad_x: Required);
    weighted_swiglu(x: Required, row_weights: Required, form: ExpertForm, out: Required);
    weighted_swiglu_backward(
        grad: Required, x: Required, row_weights: Required, form: ExpertForm, grad_x: Required, activation: Required,
        shares: Required,
    );
    quantize(x: Required, out: Required, out_scales: Required);
    dequantize(x: Required, scales: Required, out: Required);
    swiglu_fp8(x: Required, scales: Required, gate_first: bool, out: Required, out_scales: Required);
    finalize_fp8(
        x: Required, scales: Required, index_map: Required, weights: Optional, out: Required, out_scales: Required,
    );
    convert_scales(
        scales: Required, rows: usize, columns: usize, source: ScaleLayout, target: ScaleLayout, out: Required,
    );
    grouped_gemm(x: Required, weights: Required, offsets: Required, scratch: Required, transposed: bool, out: Required);
    grouped_swiglu(
        tokens: Required, gate_up: Required, bias: Optional, row_slots: Required, offsets: Required, scratch: Required,
        row_weights: Required, top_k: usize, form: ExpertForm, preactivation: Required, activation: Required,
    );
    grouped_swiglu_backward(
        tokens: Required, down: Required, preactivation: Required, row_slots: Required, offsets: Required, scratch: Required,
        row_weights: Required, top_k: usize, form: ExpertForm, grad_preactivation: Required, activation: Required,
        shares: Required,
    );
    grouped_weight_gradient(
        tokens: Required, sorted: Required, row_slots: Required, offsets: Required, scratch: Required, top_k: usize, tokens_first: bool,
        out: Required,
    );
    weight_panels(stack: Required, by_rows: OptionalPanels, by_columns: OptionalPanels);
    sorted_panels(
        x: Required, row_slots: Optional, offsets: Required, top_k: usize, in_blocks: bool, by_rows: OptionalPanels,
        by_columns: OptionalPanels,
    );
    swiglu_panels(x: Required, row_weights: Required, offsets: Required, form: ExpertForm, by_rows: Panels);
    swiglu_backward_panels(
        grad: Required, x: Required, row_weights: Required, offsets: Required, form: ExpertForm, by_rows: Panels,
        by_columns: Panels, activation: Panels, shares: Required,
    );
    grouped_gemm_fp8(
        x: Panels, row_slots: Optional, top_k: usize, weights: Panels, bias: Optional, offsets: Required,
        scratch: Required, out: Required,
    );
    grouped_forward_fp8(
        x: Panels, row_slots: Optional, top_k: usize, stack: Optional, bias: Optional, row_weights: Optional,
        offsets: Required, scratch: Required, form: ExpertForm, weights: Panels, for_backward: OptionalPanels,
        out: Required, activation: OptionalPanels,
    );
    grouped_weight_gradient_fp8(
        left: Panels, right: Panels, offsets: Required, scratch: Required, rows: usize, right_in_blocks: bool,
        out: Required,
    );
    attention(
        q: Required, k: Required, v: Required, query_extent: Optional, key_extent: Optional, causal: bool, scale: f32,
        plan: Required, out: Required, log_sums: Required,
    );
    attention_backward(
        grad: Required, q: Required, k: Required, v: Required, out: Required, log_sums: Required,
        query_extent: Optional, key_extent: Optional, causal: bool, scale: f32, plan: Required, scratch: Required,
        grad_q: Required, grad_k: Required, grad_v: Required,
    );
    general_attention(
        q: Required, k: Required, v: Required, query_extent: Optional, key_extent: Optional, sinks: Optional,
        causal: bool, window: usize, scale: f32, plan: Required, out: Required, log_sums: Required,
    );
    general_attention_backward(
        grad: Required, grad_log_sums: Optional, q: Required, k: Required, v: Required, out: Required,
        log_sums: Required, query_extent: Optional, key_extent: Optional, sinks: Optional, causal: bool, window: usize,
        scale: f32, plan: Required, scratch: Required, turns: Optional, grad_q: Required, grad_k: Required,
        grad_v: Required, sink_shares: Optional,
    );
    attention_decode(
        q: Required, k: Required, v: Required, query_mask: Optional, key_mask: Optional, scale: f32, out: Required,
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_declares_what_is_exported() {
        const MARK: &str = "/* Generated from src/ffi.rs. */\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/include/flexor_kernels.h");
        let header = std::fs::read_to_string(path).unwrap();
        let mut expected = format!("{}{MARK}", header.split_once(MARK).unwrap().0);
        for (op, parameters) in SIGNATURES {
            expected += &format!("\nFLEXOR_API int flexor_{op}(\n    const FlexorStream* stream");
            parameters.iter().for_each(|(c_type, name)| expected += &format!(",\n    {c_type} {name}"));
            expected += ");\n";
        }
        if std::env::var_os("UPDATE_HEADER").is_some() {
            return std::fs::write(path, expected).unwrap();
        }
        assert!(header == expected, "the header is stale: run this test with UPDATE_HEADER=1");
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(status(|| panic!("planted")), 2);
        assert!(LAST_ERROR.with_borrow(|message| message.to_string_lossy().contains("panicked")));
    }
}
