//! Chooses the Python environment that takes the place of the pods' image.

use std::{
    env,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

/// The variables that give a pod the chosen environment: `PATH` with it in front, and `PYTHON_EXEC` for its launcher.
pub fn variables() -> io::Result<Vec<(&'static str, OsString)>> {
    let path = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let bin = choose(&path);
    let python = bin.as_deref().and_then(python_in).filter(|_| env::var_os("PYTHON_EXEC").is_none());
    let path = env::join_paths(bin.into_iter().chain(path)).map_err(io::Error::other)?;
    Ok([("PATH", path)].into_iter().chain(python.map(|python| ("PYTHON_EXEC", python.into()))).collect())
}

/// With no active environment, as in `.venv/bin/flexor local`, the user means the one that Flexor is installed in.
fn choose(path: &[PathBuf]) -> Option<PathBuf> {
    let own = flexor_agent::own_python_environment();
    // Conda activates its base environment in every shell, and an image puts its Python on PATH. The user has chosen
    // neither, so they do not override an installation with PyTorch.
    let is_chosen = |bin: &Path| named_environment().is_some() && !is_conda_base(bin);
    active_environment(path).filter(|bin| is_chosen(bin) || !own.as_deref().is_some_and(has_pytorch)).or(own)
}

/// The `bin` folder of the active environment.
///
/// If the environment that a variable names is on `path`, the order of `path` decides, as it does in the user's shell.
/// Conda's base environment is often active underneath another.
fn active_environment(path: &[PathBuf]) -> Option<PathBuf> {
    let named = named_environment();
    if named.as_ref().is_some_and(|bin| !path.contains(bin)) {
        return named;
    }
    path.iter().find(|bin| python_in(bin).is_some()).filter(|bin| is_environment(bin)).cloned().or(named)
}

fn named_environment() -> Option<PathBuf> {
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    roots.map(|root| Path::new(&root).join("bin")).find(|bin| python_in(bin).is_some())
}

fn python_in(bin: &Path) -> Option<PathBuf> {
    ["python3", "python"].iter().map(|name| bin.join(name)).find(|file| file.is_file())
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
