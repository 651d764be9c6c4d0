//! Starts workers: forked from the standby where that equals a cold start, and cold where it does not.

use std::{
    env,
    ffi::OsString,
    io::{BufRead, BufReader},
    net::TcpListener,
    os::fd::{AsRawFd, OwnedFd},
    process::Command,
    time::{Duration, Instant},
};

use flexor_api::{
    PythonCommand,
    env::{INIT_DIR, WORKER_CHANNEL},
};
use flexor_rendezvous::ColdImport;

use crate::{
    config::Config,
    error::Error,
    init,
    process::{self, Pid},
    python,
    standby::{
        handle::{Fork, Preloaded, Standby},
        import::{Import, ImportMismatch},
        preloader::{Origin, Preloader},
    },
    worker_env::{self, Variables},
};

/// Why [`Spawner::start_store`] can fail.
pub const STORE_HAS_NO_STANDBY: &str = "the standby that was to serve the store has gone";

#[derive(Debug)]
pub struct Spawner {
    command: Vec<String>,
    pod_env: Variables,
    python_path: OsString,
    /// The variables that differ between workers or rounds, which the standby must not have.
    varying: Vec<&'static str>,
    visible_devices: Option<&'static str>,
    can_be_warm: bool,
    preloader: Preloader,
    /// What other pods import, once a coordinator has said.
    peers_imports: Vec<String>,
    cold_import: Option<ColdImport>,
    /// Whether the current workers' standby has been dropped for a mismatch. Their further reports would repeat it.
    has_mismatch: bool,
}

impl Spawner {
    pub fn new(config: &Config, pod_env: Variables, python_path: OsString) -> Result<Self, Error> {
        let mut spawner = Self {
            command: config.command.clone(),
            pod_env,
            python_path,
            varying: worker_env::varying_names(config),
            visible_devices: config.virtual_local_rank,
            can_be_warm: false,
            preloader: Preloader::default(),
            peers_imports: Vec::new(),
            cold_import: None,
            has_mismatch: false,
        };
        match spawner.why_cold(config) {
            Some(why) => tracing::info!("workers will start cold: {why}"),
            None => spawner.can_be_warm = true,
        }
        spawner.ensure_standby()?;
        Ok(spawner)
    }

    /// Whether the standby has the imports that a new pod waits for. A restart takes whatever it has.
    pub fn is_warm(&self) -> bool {
        self.preloader.is_warm()
    }

    /// Whether a worker is the interpreter itself, and not a wrapper that may exit before it.
    pub fn runs_python(&self) -> bool {
        self.can_be_warm || PythonCommand::parse(&self.command).is_some()
    }

    pub fn preloaded(&self) -> Option<&Preloaded> {
        self.preloader.preloaded()
    }

    pub fn standby_pids(&self) -> Vec<Pid> {
        self.preloader.pids()
    }

    pub fn serves_store(&self) -> bool {
        self.preloaded().is_some_and(|preloaded| preloaded.can_serve_store) && !worker_env::is_agent_store_disabled()
    }

    pub async fn start_worker(
        &mut self,
        env: &Variables,
        local_rank: u32,
        streams: [OwnedFd; 2],
    ) -> Result<Pid, Error> {
        let fds = streams.each_ref().map(AsRawFd::as_raw_fd);
        if let Some(pid) = self.preloader.fork(&Fork::Worker { env, local_rank }, &fds).await {
            return Ok(pid);
        }
        let [stdout, stderr] = streams;
        process::spawn(self.command(Some(local_rank)).envs(env).stdout(stdout).stderr(stderr))
    }

    pub async fn start_health_check(&mut self, env: &Variables, streams: [OwnedFd; 2]) -> Result<Pid, Error> {
        let fds = streams.each_ref().map(AsRawFd::as_raw_fd);
        if let Some(pid) = self.preloader.fork(&Fork::HealthCheck { env }, &fds).await {
            return Ok(pid);
        }
        let interpreter =
            PythonCommand::parse(&self.command).map_or_else(python::interpreter, |_| self.command[0].clone());
        let mut command = self.in_environment(Command::new(interpreter));
        let [stdout, stderr] = streams;
        command.args(["-c", "from flexor_shim import health_check; health_check.run()"]);
        command.envs(env).env_remove(WORKER_CHANNEL);
        process::spawn(command.stdout(stdout).stderr(stderr))
    }

    pub async fn start_store(&mut self, listener: TcpListener) -> Option<Pid> {
        self.preloader.fork(&Fork::Store, &[listener.as_raw_fd()]).await
    }

    /// Has the standby try an import that a worker had to make itself.
    pub fn learn(&mut self, import: Import) {
        if !self.has_mismatch {
            self.preloader.enqueue(import, Origin::Worker);
        }
    }

    /// Has the standby import what the running pods do.
    pub fn learn_from_peers(&mut self, targets: &[String]) {
        if self.peers_imports != targets {
            for target in targets.iter().filter(|target| !self.peers_imports.contains(target)) {
                self.preloader.enqueue(Import::named(target.clone()), Origin::Peers);
            }
            self.peers_imports = targets.to_vec();
        }
    }

    /// Makes sure that the next workers do not get an import that a worker could not use.
    pub fn handle_mismatch(&mut self, mismatch: ImportMismatch) {
        if std::mem::replace(&mut self.has_mismatch, true) {
            return;
        }
        if mismatch.is_by_script {
            let took = Duration::try_from_secs_f64(mismatch.rejection.seconds).unwrap_or_default();
            let why = mismatch.rejection.why.clone();
            self.cold_import = Some(ColdImport { target: mismatch.target.clone(), why, took });
        }
        self.preloader.handle_mismatch(mismatch);
    }

    /// Does the same for the imports that workers of other pods could not use.
    pub fn handle_peers_mismatches(&mut self, imports: &[ColdImport]) {
        for import in imports {
            if self.preloader.handle_peers_mismatch(import) {
                self.has_mismatch = true;
                self.peers_imports.clear(); // They went with the standby that was dropped.
            }
        }
    }

    /// Call it before new workers start. What they report of imports counts again.
    pub fn resume_learning(&mut self) {
        self.has_mismatch = false;
    }

    /// The latest mismatch that other pods should know of.
    pub fn cold_import(&self) -> Option<&ColdImport> {
        self.cold_import.as_ref()
    }

    /// Has the standby try its next import, and returns when to be called again at the latest.
    pub async fn advance(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        self.ensure_standby()?;
        Ok(self.preloader.advance(now).await)
    }

    /// Waits for the standby to finish an import. It is safe to cancel.
    pub async fn next_import(&mut self) {
        self.preloader.next_result().await;
    }

    pub fn handle_exit(&mut self, pid: Pid, ending: &str) {
        self.preloader.handle_exit(pid, ending);
    }

    /// Why this command cannot have a standby. One that did not load the shim would run the script instead.
    fn why_cold(&self, config: &Config) -> Option<&'static str> {
        if !config.standby {
            return Some("the standby is switched off");
        }
        let interpreted = shebang(&config.command).unwrap_or_else(|| config.command.clone());
        match PythonCommand::parse(&interpreted) {
            None => Some("the command is not a Python interpreter or script"),
            Some(python) if python.isolated => Some("with -I, -E or -S, Python does not load Flexor's sitecustomize"),
            Some(_) => {
                let mut check = Command::new(&interpreted[0]);
                check.args(["-c", "import sys; sys.exit('flexor_shim' not in sys.modules)"]);
                let loads = check.env("PYTHONPATH", &self.python_path).status().is_ok_and(|status| status.success());
                (!loads).then_some("this Python does not load Flexor's sitecustomize, which needs 3.9 and PYTHONPATH")
            }
        }
    }

    fn ensure_standby(&mut self) -> Result<(), Error> {
        if !(self.can_be_warm && self.preloader.needs_standby()) {
            return Ok(());
        }
        let mut command = self.command(None);
        // The list of devices stays, so that the standby sees what a cold worker's parent would have passed on.
        for name in self.varying.iter().filter(|&&name| Some(name) != self.visible_devices) {
            command.env_remove(name);
        }
        self.preloader.begin(Standby::start(command, &self.varying)?, Instant::now());
        self.peers_imports.clear();
        Ok(())
    }

    fn command(&self, local_rank: Option<u32>) -> Command {
        let expand =
            |word: &String| local_rank.map_or(word.clone(), |rank| word.replace("${local_rank}", &rank.to_string()));
        let mut command = Command::new(self.command.first().map_or("", String::as_str));
        command.args(self.command.iter().skip(1).map(expand));
        self.in_environment(command)
    }

    fn in_environment(&self, mut command: Command) -> Command {
        command.envs(&self.pod_env).env("PYTHONPATH", &self.python_path).env_remove(INIT_DIR);
        for name in init::LAUNCHER_COMMANDS {
            command.env_remove(init::bash_function(name));
        }
        command
    }
}

/// The command line that the kernel makes of a script's `#!` line, less any `env`.
fn shebang(command: &[String]) -> Option<Vec<String>> {
    let program = command.first().filter(|_| PythonCommand::parse(command).is_none())?;
    let search = if program.contains('/') { Some(".".into()) } else { env::var_os("PATH") }?;
    let file = env::split_paths(&search).find_map(|folder| std::fs::File::open(folder.join(program)).ok())?;
    let mut line = String::new();
    BufReader::new(std::io::Read::take(file, 256)).read_line(&mut line).ok()?;
    let words = line.strip_prefix("#!")?.split_whitespace().skip_while(|word| word.ends_with("/env") || *word == "-S");
    Some(words.map(String::from).chain(command.iter().cloned()).collect())
}
