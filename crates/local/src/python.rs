//! Chooses the Python environment that takes the place of the pods' image.

use std::{
    env,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

/// The `PATH` for pods: this process's, with the chosen environment in front.
pub fn search_path() -> io::Result<OsString> {
    let path = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    // With no active environment, as in `.venv/bin/flexor local`, the user means the one that Flexor is installed in.
    let own = flexor_agent::own_python_environment();
    // Conda activates its base environment in every shell, so that one does not override an installation with PyTorch.
    let own_has_pytorch = own.as_deref().is_some_and(has_pytorch);
    let bin = active_environment(&path).filter(|bin| !(own_has_pytorch && is_conda_base(bin))).or(own);
    env::join_paths(bin.into_iter().chain(path)).map_err(io::Error::other)
}

/// The `bin` folder of the active environment.
///
/// If the environment that a variable names is on `path`, the order of `path` decides, as it does in the user's shell.
/// Conda's base environment is often active underneath another.
fn active_environment(path: &[PathBuf]) -> Option<PathBuf> {
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    let named = roots.map(|root| Path::new(&root).join("bin")).find(|bin| has_python(bin));
    if named.as_ref().is_some_and(|bin| !path.contains(bin)) {
        return named;
    }
    path.iter().find(|bin| has_python(bin)).filter(|bin| is_environment(bin)).cloned().or(named)
}

fn has_python(bin: &Path) -> bool {
    ["python3", "python"].iter().any(|name| bin.join(name).is_file())
}

/// Whether `bin` belongs to a virtual or conda environment, or to any other Python that has PyTorch.
fn is_environment(bin: &Path) -> bool {
    bin.join("../pyvenv.cfg").exists() || bin.join("../conda-meta").exists() || has_pytorch(bin)
}

fn has_pytorch(bin: &Path) -> bool {
    bin.join("torchrun").exists()
}

fn is_conda_base(bin: &Path) -> bool {
    env::var_os("CONDA_DEFAULT_ENV").is_some_and(|name| name == "base")
        && env::var_os("CONDA_PREFIX").is_some_and(|root| Path::new(&root).join("bin") == bin)
}
