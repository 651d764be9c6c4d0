//! `spec.accelerators` and the built-in table. They decide a pool's device, backend and number of workers.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The accelerators that need no entry in `spec.accelerators`.
pub const KNOWN: &[Accelerator] = &[
    known("nvidia.com/gpu", "cuda", "nccl", "CUDA_VISIBLE_DEVICES", None),
    known("amd.com/gpu", "cuda", "nccl", "HIP_VISIBLE_DEVICES", None),
    known("gpu.intel.com/i915", "xpu", "xccl", "ZE_AFFINITY_MASK", None),
    known("gpu.intel.com/xe", "xpu", "xccl", "ZE_AFFINITY_MASK", None),
    known("huawei.com/Ascend910", "npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES", Some(Cow::Borrowed("torch_npu"))),
    known("metax-tech.com/gpu", "cuda", "nccl", "CUDA_VISIBLE_DEVICES", None),
];

/// A kind of accelerator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Accelerator {
    /// The resource that a container asks for, such as nvidia.com/gpu. What comes before the slash is its vendor.
    #[schemars(length(max = 317), regex(pattern = "^[a-z0-9.-]+/[A-Za-z0-9._-]+$"))]
    pub resource: Cow<'static, str>,

    /// PyTorch's name for the device, such as cuda.
    #[schemars(length(max = 63), regex(pattern = "^[a-z][a-z0-9_]*$"))]
    pub device: Cow<'static, str>,

    /// PyTorch's backend for its collectives, such as nccl.
    #[schemars(length(max = 63), regex(pattern = "^[a-z][a-z0-9_]*$"))]
    pub backend: Cow<'static, str>,

    /// The variable that lists the devices that a process may see, such as CUDA_VISIBLE_DEVICES.
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z_][A-Za-z0-9_]*$"))]
    pub visible_devices: Cow<'static, str>,

    /// The Python module that adds the device to PyTorch, such as torch_npu, if it needs one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = "^[A-Za-z_][A-Za-z0-9_.]*$"))]
    pub module: Option<Cow<'static, str>>,
}

impl Accelerator {
    /// The part of its resource before the slash. Two vendors never share a backend, even if both call theirs nccl.
    pub fn vendor(&self) -> &str {
        self.resource.split('/').next().unwrap_or_default()
    }
}

const fn known(
    resource: &'static str,
    device: &'static str,
    backend: &'static str,
    visible_devices: &'static str,
    module: Option<Cow<'static, str>>,
) -> Accelerator {
    use Cow::Borrowed;
    Accelerator {
        resource: Borrowed(resource),
        device: Borrowed(device),
        backend: Borrowed(backend),
        visible_devices: Borrowed(visible_devices),
        module,
    }
}
