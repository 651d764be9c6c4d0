//! The verbs and flags of `flexor checkpoint`. The doc comments are its help text.

use std::path::PathBuf;

use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Command {
    /// List the checkpoints, the oldest first
    List {
        #[command(flatten)]
        path: CheckpointPath,
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Read the checkpoints and check every byte. The exit code is 0 if none is damaged
    Verify {
        #[command(flatten)]
        path: CheckpointPath,
        /// Only the checkpoint of this step
        #[arg(long)]
        step: Option<u64>,
    },
    /// Write a model's weights as plain safetensors, which transformers loads
    Export {
        #[command(flatten)]
        path: CheckpointPath,
        /// The folder to write to
        out: PathBuf,
        /// The checkpoint of this step [default: the latest]
        #[arg(long)]
        step: Option<u64>,
        /// The entry of the saved state to export. An empty key exports all tensors
        #[arg(long, default_value = "model")]
        key: String,
        /// Start a new file after this many MiB
        #[arg(long, default_value_t = 5000)]
        shard_mib: u32,
    },
    /// Keep a checkpoint from being deleted. It then does not count against `keep`
    Pin {
        #[command(flatten)]
        path: CheckpointPath,
        /// The checkpoint of this step [default: the latest]
        #[arg(long)]
        step: Option<u64>,
    },
    /// Let a pinned checkpoint be deleted like any other
    Unpin {
        #[command(flatten)]
        path: CheckpointPath,
        /// The checkpoint of this step
        #[arg(long)]
        step: u64,
    },
    /// Copy a checkpoint into the path, for example from a backup. Every byte is checked, and the copy is pinned
    Import {
        #[command(flatten)]
        path: CheckpointPath,
        /// The checkpoint's own folder, whose name begins with `step-`. It may be on S3
        folder: String,
    },
    /// Run a keeper for the process at the other end of standard input
    #[command(hide = true)]
    Keep {
        socket: PathBuf,
        /// A host on the network that leads to the other keepers
        #[arg(long)]
        peer: String,
    },
}

#[derive(Args)]
pub struct CheckpointPath {
    /// The job's checkpoint path: a folder, or s3://bucket/prefix. A Trainer's output_dir works too
    pub path: String,
}
