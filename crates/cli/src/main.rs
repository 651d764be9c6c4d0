//! The `flexor` executable: operator, agent and command line in one.

mod checkpoint;
mod log;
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

use clap::{Args, Parser, Subcommand, ValueEnum};
use flexor_agent::{init, task};
use flexor_operator::{NodePolicy, pod::AgentImage};
use tokio::{net::unix::pipe, runtime::Builder};

/// Elastic PyTorch training, in which a fault or a resize costs about a second.
#[derive(Parser)]
#[command(name = "flexor", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script on one or more nodes, in place of torchrun or dlrover-run
    Run(Box<run::Arguments>),
    /// Run an ElasticJob on this machine, with processes for pods. Edit the file to resize or suspend it
    Local {
        /// The manifest
        job: PathBuf,
        /// Keep the job's status, and the process id of each pod, in this JSON file
        #[arg(long, value_name = "FILE")]
        status_file: Option<PathBuf>,
    },
    /// Check manifests and strategies, with no cluster
    Validate {
        /// YAML or JSON files, or - for standard input
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// List, verify or export stored checkpoints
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
    Operator(OperatorArguments),
    /// Be the first process of a job's pod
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

#[derive(Args)]
struct OperatorArguments {
    /// The image that job pods copy the agent from
    #[arg(long)]
    agent_image: String,
    /// Its imagePullPolicy
    #[arg(long, default_value = "IfNotPresent")]
    agent_pull_policy: String,
    /// A Secret for pulling it, which must exist in each job's namespace. May be repeated
    #[arg(long)]
    agent_pull_secret: Vec<String>,
    /// The Service, in the operator's namespace, that leads to the agent port
    #[arg(long)]
    service: String,
    /// The port that agents connect to, over TLS
    #[arg(long, default_value_t = 8443)]
    agent_port: u16,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    metrics_port: u16,
    /// Run only the jobs of this namespace
    #[arg(long)]
    namespace: Option<String>,
    /// Give each job a NetworkPolicy that admits only its own pods
    #[arg(long)]
    network_policies: bool,
    /// The most nodes that a pod avoids, in percent
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(..=100))]
    bad_nodes_percent: u8,
    /// How long a bad node is avoided
    #[arg(long, default_value = "1h")]
    forgive_nodes_after: flexor_api::Span,
    /// This pod's name
    #[arg(long, env = flexor_api::env::POD_NAME)]
    pod_name: String,
    /// This pod's address
    #[arg(long, env = flexor_api::env::POD_IP)]
    pod_ip: IpAddr,
}

fn main() -> ExitCode {
    confine_name_lookups();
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
        Command::Local { job, status_file } => {
            on_this_thread()?.block_on(flexor_local::run(&job, status_file.as_deref()))?
        }
        Command::Validate { files } => return Ok(u8::from(!validate::all_are_valid(&files))),
        Command::Checkpoint(command) => on_this_thread()?.block_on(checkpoint::execute(command))?,
        Command::Strategy(command) => on_this_thread()?.block_on(strategy::execute(command))?,
        Command::Simulate(arguments) => simulate::execute(arguments)?,
        Command::Crd { scale_plan } => {
            let crd = if scale_plan { flexor_api::scale_plan_crd() } else { flexor_api::crd() };
            print!("{}", serde_saphyr::to_string(&crd)?)
        }
        Command::Operator(arguments) => {
            let runtime = Builder::new_multi_thread().enable_all().build()?;
            runtime.block_on(flexor_operator::run(arguments.into_config()))?;
        }
        Command::Agent { launch: Launch::Task, command } => return Ok(on_this_thread()?.block_on(task::run(&command))?),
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

impl OperatorArguments {
    fn into_config(self) -> flexor_operator::Config {
        let Self { pod_name, pod_ip, service, agent_port, metrics_port, namespace, network_policies, .. } = self;
        let nodes = NodePolicy { most_percent: self.bad_nodes_percent, forgive_after: self.forgive_nodes_after.into() };
        let agent = AgentImage {
            name: self.agent_image,
            pull_policy: self.agent_pull_policy,
            pull_secrets: self.agent_pull_secret,
        };
        flexor_operator::Config {
            pod_name,
            pod_ip,
            service,
            agent_port,
            metrics_port,
            agent,
            namespace,
            network_policies,
            nodes,
        }
    }
}

/// The command line, in which the names `torchrun` and `dlrover-run` stand for `flexor run`.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    if name.is_some_and(|name| name != "flexor" && init::STAND_INS.contains(&name)) {
        arguments.splice(..1, ["flexor".into(), "run".into()]);
    }
    arguments
}

/// Even a static glibc loads the NSS modules that the image's `nsswitch.conf` names, and crashes if they are
/// another version's. These two are built in.
fn confine_name_lookups() {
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
