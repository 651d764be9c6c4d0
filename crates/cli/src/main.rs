//! The `flexor` executable: operator, agent and command line in one.

mod checkpoint;
mod jobs;
mod log;
mod operator;
mod output;
mod progress;
mod run;
mod simulate;
mod strategy;
mod validate;

use std::{
    ffi::OsString,
    net::IpAddr,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use flexor_agent::{init, parameter_server};
use flexor_console::dashboard::JobSource;
use tokio::{net::unix::pipe, runtime::Builder};

/// Elastic PyTorch training, in which a fault or a resize costs seconds.
#[derive(Parser)]
#[command(name = "flexor", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Jobs(jobs::Command),
    /// Run a script on one or more nodes, in place of torchrun or dlrover-run
    Run(Box<run::Arguments>),
    /// Run an ElasticJob on this machine, with processes for pods. Edit the file to resize or suspend it
    Local {
        /// The manifest
        job: PathBuf,
        /// Write the job's status, and the process id of each pod, to this JSON file
        #[arg(long, value_name = "FILE")]
        status_file: Option<PathBuf>,
        /// Serve the dashboard on 127.0.0.1 while the job runs, on this port or a free one
        #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true)]
        dashboard: Option<Option<u16>>,
    },
    /// Check manifests and strategies, with no cluster
    Validate {
        /// YAML or JSON files, or - for standard input
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// List, verify, pin, import or export stored checkpoints
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Show a strategy, or fit it to a size
    #[command(subcommand)]
    Strategy(strategy::Command),
    /// Replay a workload of jobs on a simulated cluster
    Simulate(simulate::Arguments),
    /// Print the CustomResourceDefinition of ElasticJob
    Crd {
        /// Print that of ScalePlan instead
        #[arg(long)]
        scale_plan: bool,
    },
    /// Run the operator. The Helm chart does this
    Operator(operator::Arguments),
    /// Print completions for a shell
    #[command(after_help = "Example, for ~/.bashrc: source <(flexor completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Check the operator from another pod, for `helm test`
    #[command(hide = true)]
    CheckOperator {
        #[arg(long, env = "FLEXOR_SERVICE_HOST")]
        host: IpAddr,
        #[arg(long, env = "FLEXOR_SERVICE_PORT_METRICS")]
        port: u16,
    },
    /// Print the stacks of this pod's workers
    #[command(hide = true)]
    StacksHere,
    /// Run as PID 1 of a job's pod
    #[command(hide = true)]
    Agent {
        #[arg(long)]
        launch: Launch,
        #[arg(required = true, last = true)]
        command: Vec<String>,
    },
    /// Serve a queue of shards to the process at the other end of standard input
    #[command(hide = true)]
    Shards {
        #[arg(long, env = flexor_api::env::SHARDS_KEY)]
        key: String,
    },
    /// Copy this executable into a job's pod
    #[command(hide = true)]
    Install { folder: PathBuf },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Launch {
    Worker,
    Launcher,
    Task,
}

fn main() -> ExitCode {
    restrict_name_lookups();
    let command = Cli::parse_from(arguments()).command;
    log::start(matches!(command, Command::Operator(_)));
    execute(command).map(ExitCode::from).unwrap_or_else(|error| {
        tracing::error!("{error}");
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> anyhow::Result<u8> {
    // Children die with the thread that started them, so whatever starts any stays on the main thread.
    let on_this_thread = || Builder::new_current_thread().enable_all().build();
    match command {
        Command::Run(arguments) => {
            let runtime = on_this_thread()?;
            let ending = runtime.block_on(flexor_agent::run(arguments.into_config()?));
            runtime.shutdown_background(); // A name lookup may still be waiting for a DNS server that is not there.
            return Ok(match ending? {
                flexor_agent::Ending::Succeeded => 0,
                flexor_agent::Ending::Left(signal) => 128 + signal as u8,
            });
        }
        Command::Jobs(command) => on_this_thread()?.block_on(jobs::execute(command))?,
        Command::Local { job, status_file, dashboard: None } => {
            on_this_thread()?.block_on(flexor_local::run(&job, status_file.as_deref()))?
        }
        Command::Local { job, status_file, dashboard: Some(port) } => on_this_thread()?.block_on(async {
            let folder = tempfile::TempDir::with_prefix("flexor-")?;
            let file = status_file.unwrap_or_else(|| folder.path().join("status.json"));
            tokio::spawn(jobs::open_dashboard(JobSource::StatusFile(file.clone()), port).await?.serve());
            anyhow::Ok(flexor_local::run(&job, Some(&file)).await?)
        })?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "flexor", &mut script);
            output::show(&String::from_utf8(script)?)
        }
        Command::CheckOperator { host, port } => operator::check((host, port).into())?,
        Command::StacksHere => println!("{}", flexor_agent::local_stacks()?),
        Command::Validate { files } => return Ok(u8::from(!validate::all_are_valid(&files))),
        Command::Checkpoint(command) => on_this_thread()?.block_on(checkpoint::execute(command))?,
        Command::Strategy(command) => on_this_thread()?.block_on(strategy::execute(command))?,
        Command::Simulate(arguments) => simulate::execute(arguments)?,
        Command::Crd { scale_plan } => {
            let crd = if scale_plan { flexor_api::scale_plan_crd() } else { flexor_api::crd() };
            output::show(&serde_saphyr::to_string(&crd)?)
        }
        Command::Operator(arguments) => {
            let runtime = Builder::new_multi_thread().enable_all().build()?;
            runtime.block_on(flexor_operator::run(arguments.into_config()))?;
        }
        Command::Agent { launch: Launch::Task, command } => {
            return Ok(on_this_thread()?.block_on(parameter_server::run(&command))?);
        }
        Command::Agent { launch, command } => {
            return Ok(on_this_thread()?.block_on(init::run(&command, launch == Launch::Worker))?);
        }
        Command::Shards { key } => on_this_thread()?.block_on(async {
            let owner = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
            anyhow::Ok(flexor_agent::serve_shards(owner, key, |port| println!("{port}")).await?)
        })?,
        Command::Install { folder } => init::install(&folder)?,
    }
    Ok(0)
}

/// The command line, in which the names `torchrun` and `dlrover-run` stand for `flexor run`.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    if name.is_some_and(|name| name != "flexor" && init::LAUNCHER_COMMANDS.contains(&name)) {
        arguments.splice(..1, ["flexor".into(), "run".into()]);
    }
    arguments
}

/// Even a static glibc loads the NSS modules that the image's `nsswitch.conf` names, and crashes if they are
/// from another version. The two that this allows, `files` and `dns`, are built in.
fn restrict_name_lookups() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both are C strings, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
