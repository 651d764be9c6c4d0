//! Shared memory in huge pages, where the kernel has them.
//!
//! A worker maps and pins every page of a slot, and releases them when it dies. With pages of 4 KiB that takes longer
//! than copying the snapshot. `MADV_COLLAPSE` gives huge pages even where `shmem_enabled` is `never`, which is the
//! default.

use std::{
    fs::File,
    io,
    num::NonZeroUsize,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    ptr::NonNull,
    slice,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    libc::{self, c_int, c_void},
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
    },
};

const HUGE_PAGE: usize = 2 << 20;
/// Since Linux 6.1.
const MADV_COLLAPSE: c_int = 25;

/// A file in memory, mapped here. It takes no memory until it is populated.
#[derive(Debug)]
pub struct Pages {
    file: File,
    /// Address space for the file plus one huge page, so that the mapping can be aligned to a huge page.
    reserved: NonNull<c_void>,
    len: usize,
    may_be_huge: AtomicBool,
}

// SAFETY: the mapping belongs to no thread, and the callers of `bytes` and `bytes_mut` must prevent races.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let file = File::from(memfd_create("flexor-snapshot", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(len as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;

        let room = size.saturating_add(HUGE_PAGE);
        // SAFETY: the kernel chooses addresses that nothing uses.
        let reserved = unsafe { mmap_anonymous(None, room, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }?;
        let pages = Self { file, reserved, len, may_be_huge: AtomicBool::new(true) };
        let start = NonZeroUsize::new(pages.at(0).addr());
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: this replaces only addresses that have just been reserved.
        unsafe { mmap(start, size, access, MapFlags::MAP_SHARED | MapFlags::MAP_FIXED, &pages.file, 0) }?;
        Ok(pages)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Makes the kernel allocate and zero the pages of `range`, which must begin at a multiple of a huge page. It
    /// blocks.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        assert!(range.end <= self.len);
        let whole = range.start..range.end / HUGE_PAGE * HUGE_PAGE;
        if !whole.is_empty() && self.may_be_huge.load(Ordering::Relaxed) {
            // A collapse needs one small page to start from.
            whole.clone().step_by(HUGE_PAGE).try_for_each(|at| self.allocate(at..at + 1))?;
            let collapse = || self.advise(whole.clone(), MADV_COLLAPSE);
            if collapse().or_else(|_| collapse()).is_err_and(|error| error != Errno::EAGAIN) {
                self.may_be_huge.store(false, Ordering::Relaxed);
            }
        }
        match self.advise(range.clone(), libc::MADV_POPULATE_WRITE) {
            Ok(()) => Ok(()),
            Err(_) => self.allocate(range), // Before Linux 5.14.
        }
    }

    /// # Safety
    /// Nothing may write to `range` while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is mapped, and the file cannot shrink.
        unsafe { slice::from_raw_parts(self.at(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write `range` while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "several tasks fill one file, each its own range")]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is mapped, and the file cannot shrink.
        unsafe { slice::from_raw_parts_mut(self.at(range.start), range.len()) }
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.reserved.as_ptr().cast::<u8>().map_addr(|address| address.next_multiple_of(HUGE_PAGE) + offset)
    }

    fn allocate(&self, range: Range<usize>) -> io::Result<()> {
        Ok(fallocate(&self.file, FallocateFlags::empty(), range.start as i64, range.len() as i64)?)
    }

    fn advise(&self, range: Range<usize>, advice: c_int) -> nix::Result<()> {
        // SAFETY: the range is mapped, and neither kind of advice changes its contents.
        Errno::result(unsafe { libc::madvise(self.at(range.start).cast(), range.len(), advice) }).map(drop)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: no slice outlives `self`.
        _ = unsafe { munmap(self.reserved, self.len + HUGE_PAGE) };
        // A worker may still have the file mapped, which would keep its pages.
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        _ = fallocate(&self.file, punch, 0, self.len as i64);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn only_what_is_populated_takes_memory_and_a_drop_frees_it_under_those_who_hold_the_file() {
        let pages = Pages::new(5 * HUGE_PAGE + 4096).unwrap();
        let file = File::from(pages.fd().try_clone_to_owned().unwrap());
        let taken = || file.metadata().unwrap().blocks() as usize * 512;
        pages.populate(3 * HUGE_PAGE..pages.len()).unwrap();
        assert!((2 * HUGE_PAGE + 4096..=3 * HUGE_PAGE).contains(&taken()));

        file.write_all_at(b"state", 4 * HUGE_PAGE as u64).unwrap();
        // SAFETY: the write is over.
        assert_eq!(unsafe { pages.bytes(4 * HUGE_PAGE..4 * HUGE_PAGE + 5) }, b"state");
        drop(pages);
        assert!(taken() <= HUGE_PAGE);
    }
}
