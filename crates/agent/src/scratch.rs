//! The agent's scratch folder, into which it unpacks the Python that the executable carries: the shim and the package.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::error::{Context, Error};

/// Each file's path and source. The shim puts `site-packages` last on the search path, behind any installed copy.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python.rs"));

/// The folder beside the executable that holds `flexor.kernels`, in Flexor's image and in a pod.
pub const KERNELS: &str = "flexor-kernels";

/// A socket's whole path must fit in 108 bytes.
const MAX_BASE_BYTES: usize = 70;

/// A private folder with the shim and the package in it, and room for sockets. Dropping it removes it.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self, Error> {
        let base = env::var_os(flexor_api::env::SCRATCH_DIR).map_or_else(env::temp_dir, PathBuf::from);
        let base = if base.as_os_str().len() <= MAX_BASE_BYTES { base } else { "/tmp".into() };
        let action = format!("write to {}; set TMPDIR to a folder that is writable", base.display());
        let scratch = Self(TempDir::with_prefix_in("flexor-", base).context(&action)?);

        for (path, source) in FILES {
            let file = scratch.path().join(path);
            file.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&file, source))
                .context(&action)?;
        }
        if let Some(kernels) = kernels() {
            symlink(kernels, scratch.path().join("site-packages/flexor/kernels")).context(&action)?;
        }
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// This process's `PYTHONPATH`, with the shim in front.
    pub fn python_path(&self) -> OsString {
        prepended("PYTHONPATH", &self.path().join("python"))
    }
}

/// The kernels' folder, if there is one. Their library cannot be in the executable, which Python cannot load.
pub fn kernels() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.with_file_name(KERNELS)).filter(|folder| folder.is_dir())
}

/// The search path in `variable`, with `folder` in front.
pub fn prepended(variable: &str, folder: &Path) -> OsString {
    let mut path = folder.as_os_str().to_owned();
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        path.extend([":".into(), rest]);
    }
    path
}
