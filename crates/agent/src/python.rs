//! Finds the Python that torchrun would have run under, and asks it what only PyTorch knows.

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::error::Error;

/// The `bin` folder of the virtual or conda environment that this executable is installed in.
pub fn own_python_environment() -> Option<PathBuf> {
    let bin = env::current_exe().ok()?.parent()?.to_owned();
    let root = bin.parent()?;
    (root.join("pyvenv.cfg").exists() || root.join("conda-meta").exists()).then_some(bin)
}

/// `PYTHON_EXEC`, else the Python of [`own_python_environment`], else the one beside PyTorch's torchrun, else one on `PATH`.
pub fn interpreter() -> String {
    let path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let beside_torchrun = path.iter().filter(|folder| folder.join("torchrun").exists());
    let folders = own_python_environment().into_iter().chain(beside_torchrun.chain(&path).cloned());
    let found =
        folders.flat_map(|folder| ["python3", "python"].map(|name| folder.join(name))).find(|file| file.is_file());
    env::var("PYTHON_EXEC").ok().or(found.map(|file| file.display().to_string())).unwrap_or("python3".into())
}

/// How many devices of `kind` there are: `cpu`, `gpu`, `xpu`, or `auto` for accelerators if any and else cores.
pub fn count_devices(kind: &str) -> Result<u32, Error> {
    const PROGRAM: &str = "\
import os, sys
kind = sys.argv[1]
if kind != 'cpu':
    import torch
    devices = getattr(torch, {'gpu': 'cuda', 'auto': 'accelerator'}.get(kind, kind), torch.cuda if kind == 'auto' else None)
    count = devices.device_count() if devices and devices.is_available() else 0
print(os.cpu_count() if kind == 'cpu' or kind == 'auto' and not count else count)";

    let program = interpreter();
    let output = Command::new(&program).args(["-c", PROGRAM, kind]).stderr(Stdio::inherit()).output();
    let output = output.map_err(|cause| Error::Spawn { program, cause })?;
    let count = String::from_utf8_lossy(&output.stdout).lines().last().and_then(|line| line.parse().ok());
    count.filter(|&count| count > 0).ok_or_else(|| Error::NoDevices(kind.into()))
}
