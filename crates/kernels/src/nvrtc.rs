//! The run-time compiler.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::driver::{Handle, function_table};
use crate::{Error, Result, environment};

/// Chooses the NVRTC library for this process. Without this call, the system's is used.
///
/// `FLEXOR_NVRTC` overrides `path`, and the call has no effect once a library is loaded.
pub fn load_nvrtc(path: &Path) -> Result<()> {
    Nvrtc::load(&[path.into()]).map(drop)
}

function_table!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcGetPTXSize(Handle, *mut usize);
    nvrtcGetPTX(Handle, *mut u8);
    nvrtcDestroyProgram(*mut Handle);
});

/// A file's name and text.
pub type SourceFile = (&'static str, &'static str);

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        Self::load(&["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"].map(PathBuf::from))
    }

    pub fn version(&self) -> [c_int; 2] {
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: both pointers are to live integers.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        [major, minor]
    }

    /// Compiles `main` to machine code, or to PTX when the options name a virtual architecture.
    pub fn compile(&self, main: SourceFile, headers: &[SourceFile], options: &[String]) -> Result<Vec<u8>> {
        let file = CStrings::new([main.1, main.0]);
        let texts = CStrings::new(headers.iter().map(|header| header.1));
        let names = CStrings::new(headers.iter().map(|header| header.0));
        let flags = CStrings::new(options.iter().map(String::as_str));
        let failure = |log| Error::Compile { kernel: format!("{} {}", main.0, options.join(" ")), log };

        // SAFETY: each array has the length given beside it and outlives the call, each buffer has the size that
        // NVRTC asked for, and the program is destroyed once, last.
        unsafe {
            let mut program = Handle::default();
            let status = (self.nvrtcCreateProgram)(
                &mut program,
                file.pointers[0],
                file.pointers[1],
                headers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            if status != 0 {
                return Err(failure(format!("nvrtcCreateProgram returned {status}")));
            }
            let status = (self.nvrtcCompileProgram)(program, options.len() as c_int, flags.pointers.as_ptr());
            let fetch = |measure: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
                         copy: unsafe extern "C" fn(Handle, *mut u8) -> c_int| {
                let mut size = 0;
                measure(program, &mut size);
                let mut bytes = vec![0; size];
                (size > 0 && copy(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
            };
            let log = fetch(self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog).unwrap_or_default();
            let image = fetch(self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN)
                .or_else(|| fetch(self.nvrtcGetPTXSize, self.nvrtcGetPTX));
            (self.nvrtcDestroyProgram)(&mut program);

            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            let image = image.filter(|_| status == 0).ok_or_else(|| failure(log.into()))?;
            // The kernels compile silently. A remark is likely to say that ptxas gave up on overlapping wgmma.
            if !log.is_empty() {
                eprintln!("flexor: while compiling {}: {log}", main.0);
            }
            Ok(image)
        }
    }

    fn load(candidates: &[PathBuf]) -> Result<&'static Self> {
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        let mut causes = Vec::new();
        for path in environment::nvrtc().map_or(candidates.to_vec(), |chosen| vec![chosen]) {
            match Self::open(path.as_os_str()) {
                Ok(nvrtc) => return Ok(NVRTC.get_or_init(|| nvrtc.with_builtins_beside(&path))),
                Err(error) => causes.push(error.to_string()),
            }
        }
        Err(Error::Load {
            library: "NVRTC",
            cause: causes.join("; "),
            cure: "Set FLEXOR_NVRTC to the path of libnvrtc.so, which comes with PyTorch's CUDA wheels",
        })
    }

    /// NVRTC opens its built-ins by bare name, which fails off the loader's path unless they are loaded already.
    fn with_builtins_beside(self, path: &Path) -> Self {
        let [major, minor] = self.version();
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: the library holds only data. If it is elsewhere, NVRTC finds it or says so when it compiles.
        std::mem::forget(unsafe { libloading::Library::new(builtins) });
        self
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owners: Vec<_> = texts.into_iter().map(|text| CString::new(text).expect("our text has no NUL")).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}
