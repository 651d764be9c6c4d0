//! Every environment variable of Flexor's own. torchrun's are in the agent's `worker_env.rs`.

/// Set on a pod: the folder that holds the operator's `address`, the job's `token` and `ca.crt`.
pub const CREDENTIALS_DIR: &str = "FLEXOR_CREDENTIALS_DIR";
/// Set on a pod: the UID of its job.
pub const JOB_UID: &str = "FLEXOR_JOB_UID";
/// Set on a pod: the name of its job.
pub const JOB_NAME: &str = "FLEXOR_JOB_NAME";
/// Set on a pod: its own name.
pub const POD_NAME: &str = "FLEXOR_POD_NAME";
/// Set on a pod: the address at which other pods reach it.
pub const POD_IP: &str = "FLEXOR_POD_IP";
/// Set on a pod: the name of its node.
pub const NODE_NAME: &str = "FLEXOR_NODE_NAME";
/// Set on a pod whose pool has `processesPerPod`, which wins over `--nproc-per-node`.
pub const PROCESSES: &str = "FLEXOR_PROCESSES";
/// Set on a pod that asks for accelerators: their number, the default for `--nproc-per-node`.
pub const ACCELERATORS: &str = "FLEXOR_ACCELERATORS";
/// Set on a pod that asks for accelerators: their vendor, as in the name of their resource.
pub const VENDOR: &str = "FLEXOR_VENDOR";
/// Set on a pod that asks for accelerators: PyTorch's name for them.
pub const DEVICE: &str = "FLEXOR_DEVICE";
/// Set on a pod that asks for accelerators: PyTorch's backend for them. Across vendors, workers get gloo.
pub const BACKEND: &str = "FLEXOR_BACKEND";
/// Set on a pod that asks for accelerators: the name of the variable that lists those that a process may see.
pub const VISIBLE_DEVICES_VARIABLE: &str = "FLEXOR_VISIBLE_DEVICES_VARIABLE";
/// Set on a pod whose accelerators need a Python module that adds them to PyTorch: that module's name.
pub const DEVICE_MODULE: &str = "FLEXOR_DEVICE_MODULE";
/// Set on a pod: its pool's `deviceType`.
pub const DEVICE_TYPE: &str = "FLEXOR_DEVICE_TYPE";
/// Set on a pod whose spec gives a strategy, which wins over `--strategy`: its file, or nothing for one that is inline.
pub const STRATEGY_FROM: &str = "FLEXOR_STRATEGY_FROM";
/// Set on a pod: its `terminationGracePeriodSeconds`.
pub const GRACE_SECONDS: &str = "FLEXOR_GRACE_SECONDS";
/// Set on a pod: a folder that is writable whatever its user and root file system.
pub const SCRATCH_DIR: &str = "FLEXOR_SCRATCH_DIR";
/// Set on a pod whose job has `checkpoint.path`, for the script to read.
pub const CHECKPOINT_PATH: &str = "FLEXOR_CHECKPOINT_PATH";
/// Set on a pod whose job has `checkpoint.persistEvery`.
pub const PERSIST_SECONDS: &str = "FLEXOR_PERSIST_SECONDS";
/// Set on a pod whose job has `checkpoint.keep`.
pub const CHECKPOINT_KEEP: &str = "FLEXOR_CHECKPOINT_KEEP";
/// Set on a pod whose job has `checkpoint.resumeFrom`.
pub const RESUME_FROM: &str = "FLEXOR_RESUME_FROM";

/// Set by users: `0` starts every worker cold.
pub const STANDBY: &str = "FLEXOR_STANDBY";
/// Set by users: the least level that Flexor logs, such as `debug` or `warn`.
pub const LOG: &str = "FLEXOR_LOG";

/// From PID 1 to the launcher: the folder with PID 1's socket and the stand-ins for torchrun.
pub const INIT_DIR: &str = "FLEXOR_INIT_DIR";
/// From the agent to the standby, and from a standby to its successor: what to import, as JSON.
pub const STANDBY_PLAN: &str = "FLEXOR_STANDBY_PLAN";
/// From the agent to a worker: how many calls of torchrun its pod's command has finished before this one.
pub const LAUNCH: &str = "FLEXOR_LAUNCH";
/// From the agent to a worker: `WORKER:SOCKET`, where it reports what the script does.
pub const WORKER_CHANNEL: &str = "FLEXOR_WORKER_CHANNEL";
/// From the agent to a worker: the socket of the keeper of its snapshots.
pub const KEEPER: &str = "FLEXOR_KEEPER";
/// From the agent to a worker: the number of its round.
pub const ROUND: &str = "FLEXOR_ROUND";
/// From the agent to a worker: 1 if it is started to join a job that is training, so that its rank is provisional.
pub const JOINING: &str = "FLEXOR_JOINING";
/// From the agent to a worker: the address of the job's queue of shards.
pub const SHARDS: &str = "FLEXOR_SHARDS";
/// From the agent to a worker: the key for that queue.
pub const SHARDS_KEY: &str = "FLEXOR_SHARDS_KEY";
/// From the agent to a worker: this executable.
pub const EXECUTABLE: &str = "FLEXOR_EXECUTABLE";
/// From the agent to a worker: a file with the round's pools and the sizes that the job allows, for `flexor strategy`.
pub const ROUND_LAYOUT_FILE: &str = "FLEXOR_ROUND_LAYOUT_FILE";

/// For a worker: a file with the line `ADDRESS slots=N type=NAME` for each pod, in rank order.
pub const HOSTFILE: &str = "FLEXOR_HOSTFILE";
/// For a worker: the device type of each pool, in rank order.
pub const DEVICE_TYPES: &str = "FLEXOR_DEVICE_TYPES";
/// For a worker: `1` if the round has accelerators of several vendors, or pods with and without any.
pub const CROSS_VENDOR: &str = "FLEXOR_CROSS_VENDOR";
/// For a worker with a strategy: a file with it as JSON, fitted to the round.
pub const STRATEGY_FILE: &str = "FLEXOR_STRATEGY_FILE";
/// For a worker with a strategy: the dimensions of its mesh.
pub const PARALLEL_SIZES: [&str; 5] = [
    "FLEXOR_TENSOR_PARALLEL_SIZE",
    "FLEXOR_CONTEXT_PARALLEL_SIZE",
    "FLEXOR_EXPERT_PARALLEL_SIZE",
    "FLEXOR_DATA_PARALLEL_SIZE",
    "FLEXOR_PIPELINE_PARALLEL_SIZE",
];
/// For a worker whose strategy has `pools`: the five dimensions of each, in the order of [`PARALLEL_SIZES`].
pub const PROCESS_MESHES: &str = "FLEXOR_PROCESS_MESHES";
/// For a worker whose strategy has a `layerSplit`: the layers of all stages.
pub const LAYER_SPLIT: &str = "FLEXOR_LAYER_SPLIT";
/// For a worker with a strategy: its `sharding`.
pub const SHARDING: &str = "FLEXOR_SHARDING";
/// For a worker with a strategy: its `precision`.
pub const PRECISION: &str = "FLEXOR_PRECISION";
