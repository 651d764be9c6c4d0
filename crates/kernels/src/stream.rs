//! Where kernels run: a device, a stream on it, and the checks that a tensor is fit for it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_void};
use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::driver::{Entered, Handle, call};
use crate::error::require;
use crate::kernel::Kernel;
use crate::{DType, Error, Result, Tensor};

/// A compute capability, as ten times the major version plus the minor: 90 is Hopper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capability(pub u32);

impl Capability {
    /// The oldest that the kernels run on.
    pub const AMPERE: Self = Self(80);
    /// The only one that has wgmma, which the grouped GEMM and attention need.
    pub const HOPPER: Self = Self(90);
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}

/// A CUDA stream in a device's primary context, which is the one that PyTorch and the CUDA runtime use.
#[derive(Clone, Copy)]
pub struct Stream {
    device: Option<&'static Device>,
    handle: Handle,
    capability: Capability,
}

impl Stream {
    /// The default stream of the device with this ordinal.
    pub fn new(device: i32) -> Result<Self> {
        // SAFETY: null names the default stream.
        unsafe { Self::from_raw(device, std::ptr::null_mut()) }
    }

    /// A stream that something else owns.
    ///
    /// # Safety
    ///
    /// `handle` must be a `CUstream` of the device's primary context, and outlive this value and its copies.
    pub unsafe fn from_raw(device: i32, handle: *mut c_void) -> Result<Self> {
        let device = Device::get(device)?;
        Self { device: Some(device), handle: Handle(handle as usize), capability: device.capability }.supported()
    }

    /// A stream on which ops check their arguments and compile their kernels into the cache, but run nothing.
    /// It needs no GPU, and takes tensors on device -1.
    pub fn compile_only(capability: Capability) -> Result<Self> {
        Self { device: None, handle: Handle::default(), capability }.supported()
    }

    /// This stream, running the code that an older card would get.
    pub fn emulating(self, capability: Capability) -> Result<Self> {
        let own = self.capability;
        require!(capability <= own, "capability", "is {capability}, above the device's {own}");
        Self { capability, ..self }.supported()
    }

    /// The capability that kernels are compiled for.
    pub fn capability(&self) -> Capability {
        self.capability
    }

    pub(crate) fn ordinal(&self) -> i32 {
        self.device.map_or(-1, |device| device.ordinal)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.device.map_or(2, |device| device.multiprocessors)
    }

    pub(crate) fn context(&self) -> Result<Handle> {
        let problem = || Error::Argument { name: "stream", problem: "only compiles, and has no memory".into() };
        self.device.map(|device| device.context).ok_or_else(problem)
    }

    pub(crate) fn require_hopper(&self) -> Result<()> {
        let found = self.capability;
        require!(found == Capability::HOPPER, "stream", "has compute capability {found}, and this op needs 9.0");
        Ok(())
    }

    /// The shape of a tensor that is on this device and has one of these types. It may be strided.
    pub(crate) fn strided<const RANK: usize>(
        &self,
        name: &'static str,
        tensor: &Tensor,
        dtypes: &[DType],
    ) -> Result<[usize; RANK]> {
        let device = tensor.device;
        let dtype = tensor.dtype;
        let shape = tensor.shape();
        require!(device == self.ordinal(), name, "is on device {device}: move it to device {}", self.ordinal());
        let names = || dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        require!(dtypes.contains(&dtype), name, "has type {dtype}, and must have {}", names());
        require!(shape.len() == RANK, name, "has shape {shape:?}, and must have {RANK} dimensions");
        require!(shape.iter().all(|&size| size <= MAX_SIZE), name, "has shape {shape:?}: keep each size within 2^30");
        require!(tensor.address.is_multiple_of(dtype.size() as u64), name, "is not aligned to its element size");
        require!(tensor.address != 0 || tensor.elements() == 0, name, "has a null address");
        Ok(std::array::from_fn(|i| shape[i]))
    }

    /// The same for a tensor that must be contiguous.
    pub(crate) fn shape<const RANK: usize>(
        &self,
        name: &'static str,
        tensor: &Tensor,
        dtypes: &[DType],
    ) -> Result<[usize; RANK]> {
        let shape = self.strided(name, tensor, dtypes)?;
        require!(tensor.is_contiguous(), name, "has strides {:?}: pass a contiguous copy", tensor.strides());
        Ok(shape)
    }

    /// Checks a contiguous tensor, if there is one, whose type and shape follow from other arguments.
    pub(crate) fn expect<'a, const RANK: usize>(
        &self,
        name: &'static str,
        tensor: impl Into<Option<&'a Tensor<'a>>>,
        dtype: DType,
        shape: [usize; RANK],
    ) -> Result<()> {
        let Some(tensor) = tensor.into() else { return Ok(()) };
        let found = self.shape::<RANK>(name, tensor, &[dtype])?;
        require!(found == shape, name, "has shape {found:?}, and must have {shape:?}");
        Ok(())
    }

    /// Queues zeros for a contiguous tensor.
    pub(crate) fn clear(&self, tensor: &Tensor) -> Result<()> {
        let bytes = tensor.elements() * tensor.dtype.size();
        let Some(device) = self.device.filter(|_| bytes > 0) else { return Ok(()) };
        let _context = Entered::new(device.context)?;
        // SAFETY: a contiguous view spans exactly that many bytes.
        unsafe { call!(cuMemsetD8Async(tensor.address, 0, bytes, self.handle)) }
    }

    /// Describes 16-bit elements to the bulk copy engine, for boxes under the 128-byte swizzle. All arrays list
    /// the innermost dimension first, and `strides`, in elements, starts at the second.
    pub(crate) fn tensor_map(
        &self,
        address: u64,
        sizes: &[usize],
        strides: &[usize],
        boxed: &[u32],
    ) -> Result<TensorMap> {
        const UINT16: i32 = 1;
        const SWIZZLE_128: i32 = 3;
        const L2_PROMOTION_256: i32 = 3;
        assert!(strides.len() + 1 == sizes.len() && boxed.len() == sizes.len());
        let mut map = TensorMap::default();
        let Some(device) = self.device else { return Ok(map) };
        let sizes: Vec<_> = sizes.iter().map(|&size| size as u64).collect();
        let strides: Vec<_> = strides.iter().map(|&stride| 2 * stride as u64).collect();
        let _context = Entered::new(device.context)?;
        // SAFETY: `map` has the size and alignment of a `CUtensorMap`, and the arrays have the lengths for the rank.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                UINT16,
                sizes.len() as u32,
                address,
                sizes.as_ptr(),
                strides.as_ptr(),
                boxed.as_ptr(),
                [1; 5].as_ptr(),
                0,
                SWIZZLE_128,
                L2_PROMOTION_256,
                0,
            ))
        }?;
        Ok(map)
    }

    /// Queues a kernel, unless there are no blocks.
    ///
    /// # Safety
    ///
    /// `arguments` must point at values of the kernel's parameter types, with which it stays inside live memory.
    pub(crate) unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[*const c_void]) -> Result<()> {
        let Grid { blocks, threads, argument } = grid;
        if blocks == 0 {
            return Ok(());
        }
        // Kernels number their warps in 32 bits.
        let warps = blocks.saturating_mul(threads as usize / 32);
        require!(warps < 1 << 31, argument, "is too large for one launch: split its rows");
        let Some(device) = self.device else { return kernel.image(&self.architecture()).map(drop) };
        let _context = Entered::new(device.context)?;
        let shared = kernel.shared_bytes;
        let none = std::ptr::null();
        let function = device.function(kernel, self)?;
        // SAFETY: the caller's promise.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks as u32,
                1,
                1,
                threads,
                1,
                1,
                shared,
                self.handle,
                arguments.as_ptr(),
                none
            ))
        }
    }

    fn supported(self) -> Result<Self> {
        let found = self.capability;
        require!(found >= Capability::AMPERE, "device", "has compute capability {found}, and the kernels need 8.0");
        Ok(self)
    }

    fn architecture(&self) -> String {
        match self.device {
            Some(device) if device.capability != self.capability => format!("compute_{}", self.capability.0),
            _ if self.capability == Capability::HOPPER => "sm_90a".into(),
            _ => format!("sm_{}", self.capability.0),
        }
    }
}

/// The largest size of one dimension. It leaves the kernels room to round sizes up in 32 bits.
pub(crate) const MAX_SIZE: usize = 1 << 30;

/// A launch's extent.
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: u32,
    /// The argument that the extent grows with, to blame if it is too large.
    pub argument: &'static str,
}

impl Grid {
    /// At least this many warps, in blocks of no particular meaning.
    pub fn of_warps(argument: &'static str, warps: usize) -> Self {
        Self { blocks: warps.div_ceil(8), threads: 256, argument }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct TensorMap([u64; 16]);

/// A value that a kernel can take, and the form in which it does.
pub(crate) trait Argument {
    type Raw;
    fn raw(self) -> Self::Raw;
}

macro_rules! argument {
    ($($from:ty => $to:ty, |$value:ident| $raw:expr;)*) => {$(
        impl Argument for $from {
            type Raw = $to;
            fn raw(self) -> $to {
                let $value = self;
                $raw
            }
        }
    )*};
}

argument! {
    &Tensor<'_> => u64, |tensor| tensor.address;
    Option<&Tensor<'_>> => u64, |tensor| tensor.map_or(0, |tensor| tensor.address);
    usize => i32, |size| i32::try_from(size).expect("sizes were checked");
    bool => i32, |flag| flag.into();
}

/// Lets kernels take these types as they are.
macro_rules! pass_by_value {
    ($($type:ty),*) => {$(
        impl $crate::stream::Argument for $type {
            type Raw = Self;
            fn raw(self) -> Self {
                self
            }
        }
    )*};
}
pub(crate) use pass_by_value;

pass_by_value!(f32, u64, TensorMap);

/// The argument list of [`Stream::launch`]. It lives until the end of the statement.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => {
        &[$(std::ptr::from_ref(&$crate::stream::Argument::raw($value)).cast()),*]
    };
}
pub(crate) use arguments;

type Variant = (&'static str, Vec<String>, Capability);

struct Device {
    ordinal: i32,
    context: Handle,
    capability: Capability,
    multiprocessors: usize,
    functions: Mutex<HashMap<Variant, Handle>>,
}

impl Device {
    fn get(ordinal: i32) -> Result<&'static Self> {
        static DEVICES: Mutex<BTreeMap<i32, &Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::open(ordinal)?));
        devices.insert(ordinal, device);
        Ok(device)
    }

    fn open(ordinal: i32) -> Result<Self> {
        const MULTIPROCESSORS: i32 = 16;
        const MAJOR: i32 = 75;
        const MINOR: i32 = 76;
        let mut device = 0;
        let mut context = Handle::default();
        let mut multiprocessors = 0;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: every pointer is to a live local of the right type.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetAttribute(&mut multiprocessors, MULTIPROCESSORS, device))?;
            call!(cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            call!(cuDeviceGetAttribute(&mut minor, MINOR, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let capability = Capability((major * 10 + minor) as u32);
        Ok(Self {
            ordinal,
            context,
            capability,
            multiprocessors: multiprocessors as usize,
            functions: Mutex::default(),
        })
    }

    /// The loaded kernel. The device's context must be current.
    fn function(&self, kernel: Kernel, stream: &Stream) -> Result<Handle> {
        const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;
        let variant = (kernel.name, kernel.defines.clone(), stream.capability);
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.get(&variant) {
            return Ok(*function);
        }
        let image = kernel.image(&stream.architecture())?;
        let name = CString::new(kernel.name).expect("names have no NUL");
        let mut module = Handle::default();
        let mut function = Handle::default();
        // SAFETY: the image is NVRTC's output, which ends in a NUL if it is PTX. The module is never unloaded.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes as i32))?;
        }
        functions.insert(variant, function);
        Ok(function)
    }
}
