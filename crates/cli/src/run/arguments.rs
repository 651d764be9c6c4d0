//! The flags of torchrun and of dlrover-run, and Flexor's own.

use std::{collections::BTreeSet, convert::Infallible, path::PathBuf, str::FromStr};

use clap::{Arg, Args, builder::FalseyValueParser, value_parser};
use flexor_agent::{Streams, process::Signal};
use flexor_api::Span;
use flexor_rendezvous::MAX_PODS;

const NO_EFFECT: &str = "Accepted, and reported as having no effect";

#[derive(Args)]
#[command(mut_args = add_torchrun_spellings, args_override_self = true, infer_long_args = true)]
pub struct Arguments {
    /// How many nodes: N, or MIN:MAX [default: 1, or in a pod the job's size]
    #[arg(long, value_name = "N|MIN:MAX")]
    pub nnodes: Option<Nodes>,
    /// Workers on each node: a number, auto, cpu, gpu or xpu [default: 1, or in a pod one for each accelerator]
    #[arg(long, value_name = "N")]
    pub nproc_per_node: Option<String>,
    /// The number of nodes in a round is a multiple of this
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PODS.into()))]
    pub node_unit: Option<u32>,
    /// How often the script's own failures may restart it. Lost nodes do not count [default: 0, or in a pod 3]
    #[arg(long, value_name = "N")]
    pub max_restarts: Option<u32>,
    /// A strategy, in YAML or JSON. Rounds take only sizes that it fits
    #[arg(long, value_name = "FILE")]
    pub strategy: Option<PathBuf>,
    /// Run SCRIPT as a module, as `python -m` does
    #[arg(short, long)]
    pub module: bool,
    /// Run SCRIPT itself, and not through Python
    #[arg(long)]
    pub no_python: bool,
    /// Run SCRIPT through Python, whatever --no-python and --module say
    #[arg(long)]
    pub run_path: bool,
    /// The workers' ROLE_NAME
    #[arg(long, default_value = "default")]
    pub role: String,
    /// Show each worker one accelerator, and give it LOCAL_RANK 0
    #[arg(long)]
    pub virtual_local_rank: bool,
    /// One worker for each device, unless --nproc-per-node is given
    #[arg(long)]
    pub auto_config: bool,
    /// Start every worker cold, and keep no warm standby
    #[arg(long)]
    pub no_standby: bool,

    /// One node, with a rendezvous of its own
    #[arg(long, help_heading = "Rendezvous")]
    pub standalone: bool,
    /// `static` for fixed ranks, or `c10d` for an elastic job [default: static]
    #[arg(long, value_name = "NAME", help_heading = "Rendezvous")]
    pub rdzv_backend: Option<String>,
    /// Where the nodes meet. The agent on that machine hosts the coordinator
    #[arg(long, value_name = "HOST:PORT", help_heading = "Rendezvous")]
    pub rdzv_endpoint: Option<String>,
    /// The job's id, the same on every node
    #[arg(long, value_name = "ID", help_heading = "Rendezvous")]
    pub rdzv_id: Option<String>,
    /// join_timeout, last_call_timeout, keep_alive_interval, keep_alive_max_attempt, is_host
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Rendezvous")]
    pub rdzv_conf: Option<String>,
    /// This node's rank, in a static rendezvous [default: 0]
    #[arg(long, value_name = "N", help_heading = "Rendezvous")]
    pub node_rank: Option<u32>,
    /// The node with rank 0, in a static rendezvous [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", help_heading = "Rendezvous")]
    pub master_addr: Option<String>,
    /// Its port [default: 29500]
    #[arg(long, value_name = "PORT", help_heading = "Rendezvous")]
    pub master_port: Option<u16>,
    /// Where other nodes reach this one [default: the address that faces the endpoint]
    #[arg(long, value_name = "HOST", help_heading = "Rendezvous")]
    pub local_addr: Option<String>,

    /// How long a node may be silent before it counts as lost [default: 5s]
    #[arg(long, value_name = "TIME", help_heading = "Stopping")]
    pub heartbeat_timeout: Option<Span>,
    /// Restart the workers once they have made no progress for this long; 0s is never [default: 30m]
    #[arg(long, value_name = "TIME", help_heading = "Stopping")]
    pub hang_timeout: Option<Span>,
    /// How long a new node waits for the script's next save [default: 5m]
    #[arg(long, value_name = "TIME", help_heading = "Stopping")]
    pub resize_deadline: Option<Span>,
    /// The time between SIGTERM and SIGKILL after a fault [default: 500ms]
    #[arg(long, value_name = "TIME", help_heading = "Stopping")]
    pub fault_grace: Option<Span>,
    /// The time between SIGTERM and SIGKILL in a planned stop [default: 30]
    #[arg(long, value_name = "SECONDS", help_heading = "Stopping")]
    pub shutdown_timeout: Option<u32>,
    /// The signals that are passed on to the workers, and end the agent
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = signal)]
    #[arg(default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", help_heading = "Stopping")]
    pub signals_to_handle: Vec<Signal>,

    /// Test devices and the network in pairs before training. A node that fails leaves the job
    #[arg(long, help_heading = "Health")]
    pub network_check: bool,
    /// Any level above 0 is --network-check
    #[arg(long, value_name = "LEVEL", help_heading = "Health")]
    pub precheck: Option<u8>,
    /// The same as --network-check, which times the network too
    #[arg(long, help_heading = "Health")]
    pub comm_perf_test: bool,
    /// Remove a slow node from the job, once the job can do without it
    #[arg(long, help_heading = "Health")]
    pub exclude_straggler: bool,

    /// The folder for log files
    #[arg(long, value_name = "FOLDER", help_heading = "Logs")]
    pub log_dir: Option<PathBuf>,
    /// Send streams to files: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:1,1:3
    #[arg(short, long, value_name = "STREAMS", default_value = "0", help_heading = "Logs")]
    pub redirects: Streams,
    /// Send streams to files, and to the console with a prefix
    #[arg(short, long, value_name = "STREAMS", default_value = "0", help_heading = "Logs")]
    pub tee: Streams,
    /// The prefix, with ${role_name}, ${local_rank}, ${rank} and ${hostname} [default: [${role_name}${local_rank}]:]
    #[arg(long, value_name = "TEMPLATE", help_heading = "Logs")]
    pub log_line_prefix_template: Option<String>,
    /// Show only these local ranks on the console
    #[arg(long, value_name = "RANKS", default_value = "", hide_default_value = true, help_heading = "Logs")]
    pub local_ranks_filter: Ranks,
    /// Copy teed lines of stdout that hold one of these texts to filtered_stdout.log. `,,` is a comma
    #[arg(long, value_name = "TEXTS", default_value = "", hide_default_value = true, help_heading = "Logs")]
    pub duplicate_stdout_filters: Texts,
    /// The same for stderr
    #[arg(long, value_name = "TEXTS", default_value = "", hide_default_value = true, help_heading = "Logs")]
    pub duplicate_stderr_filters: Texts,

    #[arg(long, help_heading = NO_EFFECT)]
    pub monitor_interval: Option<f64>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub exit_barrier_timeout: Option<f64>,
    #[arg(long, value_parser = ["spawn", "fork", "forkserver"], help_heading = NO_EFFECT)]
    pub start_method: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub event_log_handler: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub logs_specs: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub numa_binding: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub numa_affinity: bool,
    #[arg(long, help_heading = NO_EFFECT)]
    pub membind_policy: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub auto_tunning: bool,
    #[arg(long, help_heading = NO_EFFECT)]
    pub save_at_breakpoint: bool,
    #[arg(long, help_heading = NO_EFFECT)]
    pub accelerator: Option<String>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub training_port: Option<u16>,
    #[arg(long, help_heading = NO_EFFECT)]
    pub ucp_device_type: Option<String>,

    /// Pass --local-rank to the script, as `python -m torch.distributed.launch` does unless it is given --use-env
    #[arg(long, hide = true)]
    pub pass_local_rank: bool,
    #[arg(long, hide = true)]
    pub use_env: bool,
    /// Refused, with a pointer to `flexor completions`
    #[arg(long, hide = true)]
    pub print_completion: Option<String>,

    /// The script, and its arguments
    #[arg(required_unless_present = "print_completion", trailing_var_arg = true, value_name = "SCRIPT")]
    pub script: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Nodes {
    pub min: u32,
    pub max: u32,
}

#[derive(Clone)]
pub struct Ranks(pub BTreeSet<u32>);

#[derive(Clone)]
pub struct Texts(pub Vec<String>);

/// Each flag may also be spelt with underscores, or be given as the variable `PET_<NAME>`.
fn add_torchrun_spellings(argument: Arg) -> Arg {
    let Some(long) = argument.get_long().map(String::from) else { return argument };
    let underscored = long.replace('-', "_");
    let is_switch = !argument.get_action().takes_values();
    let argument = argument.env(format!("PET_{}", underscored.to_uppercase())).hide_env(true);
    let argument = if is_switch { argument.value_parser(FalseyValueParser::new()) } else { argument };
    if underscored == long { argument } else { argument.alias(underscored) }
}

fn signal(name: &str) -> Result<Signal, &'static str> {
    use Signal::{SIGCHLD, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSTOP};
    match name.trim().parse() {
        Ok(SIGKILL | SIGSTOP | SIGCHLD | SIGSEGV | SIGILL | SIGFPE) | Err(_) => {
            Err("name signals that can be handled, such as SIGTERM,SIGUSR1")
        }
        Ok(signal) => Ok(signal),
    }
}

impl FromStr for Nodes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (min, max) = text.split_once(':').unwrap_or((text, text));
        match (min.trim().parse(), max.trim().parse()) {
            (Ok(min @ 1..=MAX_PODS), Ok(max @ 1..=MAX_PODS)) if min <= max => Ok(Self { min, max }),
            // In `--nnodes=MIN:$NODE_NUM`, a job that was scaled down gives new pods a maximum below MIN.
            (Ok(min @ 1..=MAX_PODS), Ok(max @ 1..))
                if max < min && std::env::var_os(flexor_api::env::INIT_DIR).is_some() =>
            {
                Ok(Self { min: max, max })
            }
            _ => Err(format!("write N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_PODS}")),
        }
    }
}

impl FromStr for Ranks {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ranks = text.split(',').filter(|rank| !rank.is_empty()).map(|rank| rank.trim().parse());
        ranks.collect::<Result<_, _>>().map(Self).map_err(|_| "list local ranks, such as 0,1,2")
    }
}

impl FromStr for Texts {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let escaped = text.replace(",,", "\0");
        Ok(Self(escaped.split(',').filter(|text| !text.is_empty()).map(|text| text.replace('\0', ",")).collect()))
    }
}
