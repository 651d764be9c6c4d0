//! Where the workers' output goes: the console, and torchrun's layout of log files.

use std::{
    collections::VecDeque,
    env,
    fs::{self, File, OpenOptions},
    io::{self, PipeReader, Read, Write},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use flexor_rendezvous::Rank;

use crate::{config::Config, network};

/// How long to wait for the end of a dead process's output. The console may be blocked.
pub const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

const STREAM_NAMES: [&str; 2] = ["stdout", "stderr"];
/// How much of the end of standard error is kept, to explain a failure.
const TAIL_BYTES: usize = 8 << 10;
/// A longer line is broken, so that it cannot fill the agent's memory.
const MAX_LINE_BYTES: usize = 64 << 10;

/// The log folder. As under torchrun, it has a folder for each attempt (a start of the workers), and in that one for
/// each worker.
#[derive(Debug)]
pub struct WorkerLogs {
    root: PathBuf,
    attempts: u32,
    /// Whether the user has asked for log files. If not, the folder is temporary, and holds only the error files.
    is_kept: bool,
}

/// What one worker writes to.
#[derive(Debug)]
pub struct WorkerOutput {
    pub streams: [OwnedFd; 2],
    pub error_file: PathBuf,
}

impl WorkerLogs {
    pub fn new(config: &Config, scratch: &Path) -> io::Result<Self> {
        let logs = &config.logs;
        let wants_files = !(logs.redirects.is_empty() && logs.tee.is_empty());
        let base = logs.dir.clone().or_else(|| wants_files.then(env::temp_dir));
        let Some(base) = base.filter(|base| base != "/dev/null") else {
            return Ok(Self { root: scratch.join("logs"), attempts: 0, is_kept: false });
        };
        fs::create_dir_all(&base)?;
        let root = tempfile::TempDir::with_prefix_in(format!("{}_", config.run_id.replace('/', "_")), base)?.keep();
        tracing::info!("the workers' logs are in {}", root.display());
        Ok(Self { root, attempts: 0, is_kept: true })
    }

    pub fn begin_attempt(&mut self) {
        if !self.is_kept {
            _ = fs::remove_dir_all(&self.root);
        }
        self.attempts += 1;
    }

    /// Opens a worker's streams. `on_close` is given the end of its standard error once that has closed.
    pub fn open(
        &self,
        config: &Config,
        rank: Rank,
        local_rank: u32,
        on_close: impl FnOnce(String) + Send + 'static,
    ) -> io::Result<WorkerOutput> {
        let attempt = self.root.join(format!("attempt_{}", self.attempts - 1));
        let folder = attempt.join(local_rank.to_string());
        fs::create_dir_all(&folder)?;

        let logs = &config.logs;
        let copier = |stream: usize, console: &dyn AsFd| {
            let teed = logs.tee.has(local_rank, stream);
            let redirected = logs.redirects.has(local_rank, stream);
            let shown =
                (teed || !redirected) && (logs.console_ranks.is_empty() || logs.console_ranks.contains(&local_rank));
            let filters = &logs.filters[stream];
            let append = |path: PathBuf| OpenOptions::new().create(true).append(true).open(path);
            let file = || append(folder.join(format!("{}.log", STREAM_NAMES[stream])));
            let duplicates = || append(attempt.join(format!("filtered_{}.log", STREAM_NAMES[stream])));
            io::Result::Ok(StreamCopier {
                console: shown.then(|| console.as_fd().try_clone_to_owned()).transpose()?.map(File::from),
                file: (self.is_kept && (teed || redirected)).then(file).transpose()?,
                prefix: teed.then(|| prefix(config, rank, local_rank)),
                duplicates: (teed && !filters.is_empty())
                    .then(duplicates)
                    .transpose()?
                    .map(|file| (file, filters.clone())),
            })
        };
        let stdout = match copier(0, &io::stdout())? {
            StreamCopier { console: Some(only), file: None, prefix: None, .. } => only.into(),
            copier => copier.start(drop)?,
        };
        Ok(WorkerOutput {
            streams: [stdout, copier(1, &io::stderr())?.start(on_close)?],
            error_file: folder.join("error.json"),
        })
    }
}

/// This process's standard error, for a child. `on_close` is given the end of what was written, once it has closed.
pub fn watched_stderr(on_close: impl FnOnce(String) + Send + 'static) -> io::Result<OwnedFd> {
    let console = Some(io::stderr().as_fd().try_clone_to_owned()?.into());
    StreamCopier { console, file: None, prefix: None, duplicates: None }.start(on_close)
}

/// Copies one stream of one worker.
struct StreamCopier {
    console: Option<File>,
    file: Option<File>,
    /// With a prefix, whole lines go to the console.
    prefix: Option<String>,
    /// A file for the lines that contain one of these filters.
    duplicates: Option<(File, Vec<String>)>,
}

impl StreamCopier {
    /// Copies on a thread, so that a console that blocks stalls only the worker, and returns the end to write to.
    fn start(self, on_close: impl FnOnce(String) + Send + 'static) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        std::thread::Builder::new().name("output".into()).spawn(move || on_close(self.run(reader)))?;
        Ok(writer.into())
    }

    fn run(mut self, mut reader: PipeReader) -> String {
        let mut buffer = [0; 8192];
        let mut line = Vec::new();
        let mut tail = VecDeque::new();
        loop {
            let chunk = match reader.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => break,
                Ok(length) => &buffer[..length],
            };
            tail.extend(chunk);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            write(self.file.as_mut(), chunk);
            if self.prefix.is_none() {
                write(self.console.as_mut(), chunk);
                continue;
            }
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend(piece);
                if piece.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                    self.write_line(&mut line);
                }
            }
        }
        if !line.is_empty() {
            self.write_line(&mut line);
        }
        String::from_utf8_lossy(tail.make_contiguous()).into_owned()
    }

    fn write_line(&mut self, line: &mut Vec<u8>) {
        let text = line.strip_suffix(b"\n").unwrap_or(line);
        let whole = [self.prefix.as_deref().unwrap_or_default().as_bytes(), text, b"\n"].concat();
        write(self.console.as_mut(), &whole);
        if let Some((file, filters)) = &mut self.duplicates
            && filters.iter().any(|filter| String::from_utf8_lossy(text).contains(filter))
        {
            write(Some(file), &whole);
        }
        line.clear();
    }
}

/// A full disk or a closed console is no reason to stop training.
fn write(file: Option<&mut File>, bytes: &[u8]) {
    if let Some(file) = file {
        _ = file.write_all(bytes);
    }
}

fn prefix(config: &Config, rank: Rank, local_rank: u32) -> String {
    let template = config.logs.prefix.clone().unwrap_or("[${role_name}${local_rank}]:".into());
    let values = [
        ("role_name", config.role.clone()),
        ("local_rank", local_rank.to_string()),
        ("rank", rank.to_string()),
        ("hostname", network::host_name()),
    ];
    values.iter().fold(template, |text, (name, value)| {
        text.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
    })
}
