//! Checks that the checkpoint folder is on a volume. The manifest alone cannot show that, since a script may choose it.

use std::{env, path::Path};

use flexor_api::env::SCRATCH_DIR;
use procfs::process::{MountInfos, Process};

/// Why checkpoints in `path` would be lost with this pod. It blocks for as long as the file system does.
pub fn why_not_durable(path: &str) -> Option<String> {
    // This is set only in a pod on Kubernetes, whose root file system ends with it.
    env::var_os(SCRATCH_DIR)?;
    let folder = Some(Path::new(path)).filter(|folder| folder.is_absolute())?;
    let real = folder.ancestors().find_map(|folder| folder.canonicalize().ok())?;
    let mounts = Process::myself().and_then(|process| process.mountinfo()).ok()?;
    (!is_mounted(&real, &mounts)).then(|| {
        format!(
            "{path} is on no volume, so checkpoints will be lost with the pod. \
             Mount a volume there that all pods share, or give an s3:// address"
        )
    })
}

fn is_mounted(path: &Path, mounts: &MountInfos) -> bool {
    // procfs leaves the kernel's escapes in a mount point.
    let mut points = mounts.iter().map(|mount| mount.mount_point.to_string_lossy());
    points.any(|point| point != "/" && path.starts_with(point.replace(r"\040", " ")))
}

#[cfg(test)]
mod tests {
    use procfs::FromRead;

    use super::*;

    #[test]
    fn only_a_folder_below_a_mount_point_is_on_a_volume() {
        let mounts = "1 0 0:1 / / rw - overlay overlay rw\n2 1 0:2 / /app/my\\040data rw - nfs server:/ rw";
        let mounts = MountInfos::from_read(mounts.as_bytes()).unwrap();
        let paths = ["/app/my data/gpt", "/app/my data", "/app/my database", "/app"];
        assert_eq!(paths.map(|path| is_mounted(Path::new(path), &mounts)), [true, true, false, false]);
    }
}
