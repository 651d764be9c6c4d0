//! A thread pool for the work that grows with a part's size: encrypting, hashing, scanning and zeroing pages.
//!
//! A keeper makes its decisions on its own single thread, so its state changes only across an `await`.

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinSet,
};

use crate::Error;

/// How many blocks of one transfer are in flight at once, each on its own connection.
pub const STREAMS: usize = 8;
/// Enough to fill a link of 100 Gbit/s. The other cores are left to training.
const MAX_THREADS: usize = 8;

/// The pool, as a Tokio runtime that the whole process shares. The first call starts it.
pub fn runtime() -> io::Result<Handle> {
    // A simulated pod has one runtime, with a clock of its own.
    if cfg!(test) {
        return Ok(Handle::current());
    }
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let start =
        || Builder::new_multi_thread().worker_threads(thread_count()).thread_name("transfer").enable_all().build();
    RUNTIME
        .get_or_init(start)
        .as_ref()
        .map(|it| it.handle().clone())
        .map_err(|error| io::Error::other(error.to_string()))
}

/// Runs `work` in the pool. Dropping the future cancels it.
pub async fn run<T: Send + 'static>(work: impl Future<Output = Result<T, Error>> + Send + 'static) -> Result<T, Error> {
    run_on(&runtime().map_err(Error::keeper)?, work).await
}

/// Runs `work` on `runtime`. Dropping the future cancels it.
pub async fn run_on<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let mut task = JoinSet::new();
    task.spawn_on(work, runtime);
    task.join_next().await.expect("it has a task").map_err(Error::keeper)?
}

/// Runs the jobs, [`STREAMS`] at once, until one fails.
pub async fn run_all<F>(jobs: Vec<F>) -> Result<(), Error>
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    stream::iter(jobs).map(run).buffer_unordered(STREAMS).try_collect().await
}

/// The result for the first of `items` for which `check` returns `Some`. It uses up to `threads`, and blocks.
pub fn find_map<I: Sync, T: Send>(items: &[I], threads: usize, check: impl Fn(&I) -> Option<T> + Sync) -> Option<T> {
    let next = AtomicUsize::new(0);
    let search = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if let Some(found) = check(items.get(index)?) {
                return Some((index, found));
            }
        }
    };
    thread::scope(|scope| {
        // If a thread cannot be started, this one takes over its share.
        let start = |_| thread::Builder::new().spawn_scoped(scope, search).ok();
        let helpers = Vec::from_iter((1..threads.min(thread_count())).filter_map(start));
        let own = search();
        let theirs = helpers.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        theirs.flatten().chain(own).min_by_key(|(index, _)| *index).map(|(_, found)| found)
    })
}

fn thread_count() -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    *COUNT.get_or_init(|| thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_on_several_threads_finds_the_first_match() {
        let items = Vec::from_iter(0..10_000);
        assert_eq!(find_map(&items, 4, |&item| (item % 1000 == 999).then_some(item)), Some(999));
        assert_eq!(find_map(&items, 4, |&item| (item < 0).then_some(item)), None);
    }
}
