//! How much memory is left, under the limits of this process's cgroups and of the machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs::{FromRead, ProcessCGroups};

/// A memory limit, and the usage under it that the kernel cannot reclaim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub limit: u64,
    pub used: u64,
}

impl Usage {
    pub fn free(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Whether less than a tenth of the limit is free. Snapshots must leave that much of a cgroup's limit unused.
    pub fn is_near_the_limit(self) -> bool {
        self.free() < self.limit / 10
    }
}

/// The names of a cgroup's limit, its usage, the prefix of its totals in `memory.stat`, and its count of kills.
const V1: [&str; 4] = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "memory.oom_control"];
const V2: [&str; 4] = ["memory.max", "memory.current", "", "memory.events"];

pub fn machine() -> Option<Usage> {
    // `procfs::Meminfo` fails without fields that gVisor leaves out, such as `Slab`.
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let limit = field(&info, "MemTotal:")? << 10;
    let available = field(&info, "MemAvailable:")? << 10;
    Some(Usage { limit, used: limit.saturating_sub(available) })
}

/// The usage of the cgroup with the least free memory, among this process's cgroup and its ancestors.
pub fn cgroup() -> Option<Usage> {
    tightest(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

/// The bytes of this process's own cgroup that the kernel cannot reclaim.
pub fn memory_in_use() -> Option<u64> {
    let (folders, names) = folders(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)?;
    folders.iter().find_map(|folder| used(folder, names))
}

/// How many processes in this process's cgroup the kernel's OOM killer has killed.
pub fn memory_kills() -> u64 {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    kills(Path::new("/sys/fs/cgroup"), &memberships).unwrap_or(0)
}

fn kills(mount: &Path, memberships: &str) -> Option<u64> {
    let (folders, [.., events]) = folders(mount, memberships)?;
    folders.iter().find_map(|folder| field(&fs::read_to_string(folder.join(events)).ok()?, "oom_kill"))
}

fn tightest(mount: &Path, memberships: &str) -> Option<Usage> {
    let (folders, names) = folders(mount, memberships)?;
    folders.iter().filter_map(|folder| usage(folder, names)).min_by_key(|usage| usage.free())
}

/// The folders that may belong to this process's cgroup and its ancestors, and the names of the files in them.
fn folders(mount: &Path, memberships: &str) -> Option<(Vec<PathBuf>, [&'static str; 4])> {
    let ProcessCGroups(groups) = ProcessCGroups::from_read(memberships.as_bytes()).ok()?;
    let (root, path, names) = match groups.iter().find(|group| group.controllers.iter().any(|it| it == "memory")) {
        Some(group) => (mount.join("memory"), &group.pathname, V1),
        None => (mount.into(), &groups.iter().find(|group| group.controllers.is_empty())?.pathname, V2),
    };
    // In a container the path may be the host's while the mount begins at the container's own cgroup.
    Some((Path::new(path.trim_start_matches('/')).ancestors().map(|below| root.join(below)).collect(), names))
}

fn usage(folder: &Path, names @ [limit, ..]: [&str; 4]) -> Option<Usage> {
    // Version 1 writes "no limit" as a huge number.
    Some(Usage { limit: number(&folder.join(limit)).filter(|&limit| limit < 1 << 60)?, used: used(folder, names)? })
}

fn used(folder: &Path, [_, usage, total, _]: [&str; 4]) -> Option<u64> {
    // The page cache may grow or shrink between two reads, so take the lower of the usages before and after. A keeper
    // remembers the peak, so one reading that is too high would last.
    let before = number(&folder.join(usage))?;
    let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
    let cache: u64 =
        ["active_file", "inactive_file"].iter().filter_map(|it| field(&stat, &format!("{total}{it}"))).sum();
    Some(number(&folder.join(usage))?.min(before).saturating_sub(cache))
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_whitespace();
    words.find(|word| *word == name).and_then(|_| words.next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        root
    }

    #[test]
    fn the_pods_limit_is_found_above_a_container_with_none_and_the_page_cache_is_not_counted() {
        let root = tree(&[
            ("pod/main/memory.max", "max\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 200\nshmem 100\ninactive_file 500\nactive_file 100\n"),
        ]);
        assert_eq!(tightest(root.path(), "0::/pod/main\n"), Some(Usage { limit: 1000, used: 300 }));
    }

    #[test]
    fn kills_are_counted_under_both_versions() {
        let root = tree(&[
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
            ("main/memory.events", "max 9\noom 5\noom_kill 2\noom_group_kill 0\n"),
        ]);
        assert_eq!(["4:memory:/main\n", "0::/main\n"].map(|it| kills(root.path(), it)), [Some(3), Some(2)]);
    }

    #[test]
    fn a_version_one_container_finds_its_limit_at_the_top_of_its_mount() {
        let root = tree(&[
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "900\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\ntotal_active_file 0\n"),
        ]);
        let memberships = "5:cpu,cpuacct:/a\n4:memory:/kubepods/pod/main\n0::/\n";
        assert_eq!(tightest(root.path(), memberships), Some(Usage { limit: 1000, used: 400 }));
    }
}
