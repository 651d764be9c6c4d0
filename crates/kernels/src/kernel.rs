//! The CUDA sources, and one variant of a kernel.

use std::fmt::Display;

use sha2::{Digest, Sha256};

use crate::nvrtc::{Nvrtc, SourceFile};
use crate::{Result, cache, environment};

/// The kernel of that name, from `cuda/NAME.cu`, with the macros that select its variant.
macro_rules! kernel {
    ($name:literal $(, $define:ident = $value:expr)* $(,)?) => {
        $crate::kernel::Kernel::new($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $name, ".cu")))
            $(.define(stringify!($define), $value))*
    };
}
pub(crate) use kernel;

macro_rules! headers {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../cuda/", $name)))),*] };
}

const HEADERS: &[SourceFile] = headers![
    "attention_masks.cuh",
    "attention_tiles.cuh",
    "sequences.cuh",
    "fp8.cuh",
    "gemm_epilogue.cuh",
    "gemm_schedule.cuh",
    "numeric.cuh",
    "panel_tiles.cuh",
    "panels.cuh",
    "pipeline.cuh",
    "rows.cuh",
    "scores.cuh",
    "swiglu.cuh",
    "wgmma.cuh",
];

pub struct Kernel {
    pub name: &'static str,
    pub defines: Vec<String>,
    pub shared_bytes: u32,
    text: &'static str,
}

impl Kernel {
    pub fn new(name: &'static str, text: &'static str) -> Self {
        Self { name, defines: Vec::new(), shared_bytes: 0, text }
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push(format!("-D{name}={value}"));
        self
    }

    /// Asks for dynamic shared memory. The source sees the amount, and asserts that it is enough.
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self.define("SHARED_BYTES", bytes)
    }

    /// The compiled kernel for an architecture such as `sm_90a`, from the cache if it is there.
    pub fn image(&self, architecture: &str) -> Result<Vec<u8>> {
        let nvrtc = Nvrtc::get()?;
        let mut options = vec![format!("-arch={architecture}"), "-std=c++17".into(), "-default-device".into()];
        options.extend_from_slice(&self.defines);

        let mut key = Sha256::new_with_prefix(format!("{:?} {options:?}", nvrtc.version()));
        key.update(self.text);
        HEADERS.iter().for_each(|(_, text)| key.update(text));
        let entry = format!("{}-{architecture}-{:.32x}", self.name, key.finalize());
        cache::get_or_build(environment::cache().as_deref(), &entry, || {
            nvrtc.compile((self.name, self.text), HEADERS, &options)
        })
    }
}
