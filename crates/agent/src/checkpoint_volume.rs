//! Finds a checkpoint folder that is in a container's own files, where the manifest alone could not show it.

use std::{env, fs, path::Path};

use flexor_api::env::SCRATCH_DIR;

/// Why checkpoints in `path` would be lost with this pod. It blocks for as long as the file system does.
pub fn problem(path: &str) -> Option<String> {
    // Only a pod on Kubernetes has this, and loses its root.
    env::var_os(SCRATCH_DIR)?;
    let folder = Some(Path::new(path)).filter(|folder| folder.is_absolute())?;
    let real = folder.ancestors().find_map(|folder| folder.canonicalize().ok())?;
    let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
    (!is_mounted(&real, &mounts)).then(|| {
        format!(
            "{path} is on no volume, so checkpoints will be lost with the pod. \
             Mount a volume there that all pods share, or give an s3:// address"
        )
    })
}

fn is_mounted(path: &Path, mountinfo: &str) -> bool {
    let mut points = mountinfo.lines().filter_map(|line| line.split(' ').nth(4));
    points.any(|point| point != "/" && path.starts_with(point.replace(r"\040", " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_below_a_mount_point_is_on_a_volume() {
        let mounts = "1 0 0:1 / / rw - overlay overlay rw\n2 1 0:2 / /app/my\\040data rw - nfs server:/ rw";
        let paths = ["/app/my data/gpt", "/app/my data", "/app/my database", "/app"];
        assert_eq!(paths.map(|path| is_mounted(Path::new(path), mounts)), [true, true, false, false]);
    }
}
