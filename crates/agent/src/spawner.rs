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
    Config, Error, init,
    process::{self, Pid},
    standby::preloader::{Origin, Preloader},
    standby::{Fork, Import, Standby, Warmth},
    worker_channel::Difference,
    worker_env::{self, Variables},
};

#[derive(Debug)]
pub struct Spawner {
    command: Vec<String>,
    constant: Variables,
    python_path: OsString,
    varying: Vec<&'static str>,
    visible_devices: Option<&'static str>,
    can_be_warm: bool,
    preloader: Preloader,
    /// What other pods import, once a coordinator has said.
    shared: Vec<String>,
    cold_import: Option<ColdImport>,
}

impl Spawner {
    pub fn new(config: &Config, constant: Variables, python_path: OsString) -> Result<Self, Error> {
        let mut spawner = Self {
            command: config.command.clone(),
            constant,
            python_path,
            varying: worker_env::varying(config),
            visible_devices: config.virtual_local_rank,
            can_be_warm: false,
            preloader: Preloader::default(),
            shared: Vec::new(),
            cold_import: None,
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

    pub fn warmth(&self) -> Option<&Warmth> {
        self.preloader.warmth()
    }

    pub fn standby_pids(&self) -> Vec<Pid> {
        self.preloader.pids()
    }

    pub fn serves_store(&self) -> bool {
        self.warmth().is_some_and(|warmth| warmth.store) && !worker_env::store_is_opted_out()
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

    pub async fn start_check(&mut self, env: &Variables, streams: [OwnedFd; 2]) -> Result<Pid, Error> {
        if let Some(pid) = self.preloader.fork(&Fork::Check { env }, &streams.each_ref().map(AsRawFd::as_raw_fd)).await
        {
            return Ok(pid);
        }
        let python = PythonCommand::parse(&self.command).map_or_else(crate::interpreter, |_| self.command[0].clone());
        let mut command = self.in_environment(Command::new(python));
        let [stdout, stderr] = streams;
        command.args(["-c", "from flexor_shim import checkup; checkup.run()"]).envs(env).env_remove(WORKER_CHANNEL);
        process::spawn(command.stdout(stdout).stderr(stderr))
    }

    pub async fn start_store(&mut self, listener: TcpListener) -> Option<Pid> {
        self.preloader.fork(&Fork::Store, &[listener.as_raw_fd()]).await
    }

    /// Notes an import that a worker had to make for itself.
    pub fn note_import(&mut self, import: Import) {
        self.preloader.enqueue(import, Origin::Worker);
    }

    /// Has the standby import what the running pods do.
    pub fn learn_from_peers(&mut self, targets: &[String]) {
        if self.shared != targets {
            for target in targets.iter().filter(|target| !self.shared.contains(target)) {
                self.preloader.enqueue(Import::named(target.clone()), Origin::Peers);
            }
            self.shared = targets.to_vec();
        }
    }

    /// Makes sure that the next workers do not get an import that has proved to differ.
    pub fn discard(&mut self, difference: Difference) {
        if difference.is_by_script {
            let took = Duration::try_from_secs_f64(difference.rejection.seconds).unwrap_or_default();
            let why = difference.rejection.why.clone();
            self.cold_import = Some(ColdImport { target: difference.target.clone(), why, took });
        }
        self.preloader.discard(difference);
    }

    /// The latest import that has proved to differ here.
    pub fn cold_import(&self) -> Option<&ColdImport> {
        self.cold_import.as_ref()
    }

    /// Discards those that have proved to differ in other pods. True if the standby had made one of them.
    pub fn discard_as_peers_have(&mut self, imports: &[ColdImport]) -> bool {
        let had_made_one = imports.iter().filter(|cold| self.preloader.follow_peer(cold)).count() > 0;
        if had_made_one {
            self.shared.clear(); // What it had learned from them is gone too.
        }
        had_made_one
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

    /// Why no standby can stand for this worker. One that did not load the shim would run the script instead.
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
        // The device list stays, for the standby to see what a cold worker's parent would have passed on.
        for name in self.varying.iter().filter(|&&name| Some(name) != self.visible_devices) {
            command.env_remove(name);
        }
        self.preloader.begin(Standby::start(command, &self.varying)?, Instant::now());
        self.shared.clear();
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
        command.envs(&self.constant).env("PYTHONPATH", &self.python_path).env_remove(INIT_DIR);
        for name in init::STAND_INS {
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
