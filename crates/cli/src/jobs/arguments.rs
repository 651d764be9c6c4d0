//! The verbs and flags for jobs on a cluster. The doc comments are their help text.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use flexor_api::Span;
use flexor_console::{Replicas, Submission, Target};

#[derive(Subcommand)]
pub enum Command {
    /// Create an ElasticJob from a command
    #[command(after_help = "Example: flexor submit --image my-image --replicas 2:8 --gpus 1 -- python train.py")]
    Submit(Box<Submit>),
    /// List jobs
    #[command(visible_alias = "ls")]
    List {
        /// List the jobs of all namespaces
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: OutputFlags,
        #[command(flatten)]
        cluster: ClusterFlags,
    },
    /// Say whether a job trains, how fast, when it will end, what went wrong, and why it has its size
    Status {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        output: OutputFlags,
    },
    /// Print the logs of all of a job's pods, merged by time
    Logs(Logs),
    /// Show the Python stack of each worker of a running job, without stopping it
    Stacks {
        #[command(flatten)]
        job: Job,
        /// Print them in this format
        #[arg(short, long)]
        output: Option<Format>,
    },
    /// Change a job's number of pods
    Scale {
        #[command(flatten)]
        job: Job,
        /// The new number of pods
        #[arg(long)]
        replicas: u32,
        /// The pool to resize [default: the only one, else worker]
        #[arg(long)]
        pool: Option<String>,
    },
    /// Store a job's latest snapshot, stop its pods, and keep the job
    Suspend(Job),
    /// Start a suspended job again
    Resume(Job),
    /// Store a job's latest snapshot now, and wait until that is done
    Persist {
        #[command(flatten)]
        job: Job,
        /// How long to wait
        #[arg(long, default_value = "30m", value_name = "TIME")]
        timeout: Span,
    },
    /// Run a failed job again, from its latest checkpoint
    Retry(Job),
    /// Serve a dashboard of jobs on this machine, using your own credentials
    Dashboard {
        /// Show the jobs of all namespaces
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        /// The port on 127.0.0.1 [default: a free one]
        #[arg(long)]
        port: Option<u16>,
        /// Show the job of the `flexor local` that writes this status file
        #[arg(long, value_name = "FILE", conflicts_with_all = ["all_namespaces", "ClusterFlags"])]
        status_file: Option<PathBuf>,
        #[command(flatten)]
        cluster: ClusterFlags,
    },
}

#[derive(Args)]
#[command(next_help_heading = "As for kubectl")]
pub struct ClusterFlags {
    /// The namespace [default: the context's]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(Args)]
pub struct Job {
    /// The job's name
    #[arg(value_name = "JOB")]
    pub name: String,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Print the ElasticJob itself, in this format
    #[arg(short, long)]
    pub output: Option<Format>,
    /// Keep running, and show each change
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

#[derive(Args)]
pub struct Logs {
    /// Keep printing until the job ends, also from pods that start later
    #[arg(short, long)]
    pub follow: bool,
    /// Show the log before the latest incident's first cause, or before incident N of `flexor status`
    #[arg(long, value_name = "N", num_args = 0..=1, conflicts_with_all = ["follow", "since", "pod"])]
    pub incident: Option<Option<usize>>,
    /// Only this pod, such as worker-3. May be repeated
    #[arg(long)]
    pub pod: Vec<String>,
    /// Only each pod's last lines [default: all, or 40 for an incident]
    #[arg(long, value_name = "LINES")]
    pub tail: Option<u32>,
    /// Only lines newer than this, such as 10m
    #[arg(long, value_name = "TIME")]
    pub since: Option<Span>,
    /// Begin each line with its time
    #[arg(long)]
    pub timestamps: bool,
    #[command(flatten)]
    pub job: Job,
}

#[derive(Args)]
pub struct Submit {
    /// The image, with your code and PyTorch
    #[arg(long)]
    image: String,
    /// The number of pods, or a minimum and a maximum for the brain to choose between, as in 2:8
    #[arg(long, default_value = "1")]
    replicas: Replicas,
    /// The job's name [default: its script's]
    #[arg(long)]
    name: Option<String>,
    /// NVIDIA GPUs in each pod
    #[arg(long)]
    gpus: Option<u32>,
    /// CPUs in each pod
    #[arg(long)]
    cpu: Option<String>,
    /// Memory in each pod, such as 32Gi
    #[arg(long)]
    memory: Option<String>,
    /// An environment variable. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// A PersistentVolumeClaim to mount. May be repeated
    #[arg(long, value_name = "CLAIM:/FOLDER")]
    volume: Vec<String>,
    /// Where checkpoints go: a folder that every pod mounts, or s3://bucket/prefix
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<String>,
    /// Only print the manifest. This needs no cluster
    #[arg(long, conflicts_with = "wait")]
    pub dry_run: bool,
    /// The format of that manifest
    #[arg(short, long, requires = "dry_run")]
    pub output: Option<Format>,
    /// Show the job's progress until it ends. The exit code is 0 if it succeeds
    #[arg(long)]
    pub wait: bool,
    /// What each pod runs
    #[arg(required = true, last = true)]
    command: Vec<String>,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl ClusterFlags {
    pub fn target(&self, all_namespaces: bool) -> Target {
        let Self { namespace, context, kubeconfig } = self;
        Target {
            kubeconfig: kubeconfig.clone(),
            context: context.clone(),
            namespace: namespace.clone(),
            all_namespaces,
        }
    }
}

impl Submit {
    pub fn submission(&self) -> Submission {
        Submission {
            name: self.name.clone(),
            image: self.image.clone(),
            replicas: self.replicas,
            gpus: self.gpus,
            cpu: self.cpu.clone(),
            memory: self.memory.clone(),
            env: self.env.clone(),
            volumes: self.volume.clone(),
            checkpoint: self.checkpoint.clone(),
            command: self.command.clone(),
        }
    }
}
