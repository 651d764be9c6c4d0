//! The environment that torchrun gives its workers, after `torch/distributed/elastic/agent/server`.

use std::{collections::BTreeMap, env, path::Path};

use flexor_api::env::{BACKEND, EXECUTABLE, KEEPER, ROUND, SHARDS, SHARDS_KEY, WORKER_CHANNEL};
use flexor_rendezvous::Assignment;

use crate::{Config, round_layout, shards};

pub type Variables = BTreeMap<&'static str, String>;

/// What differs between workers or rounds, in the order in which [`for_worker`] gives the values.
const VARYING: [&str; 16] = [
    "RANK",
    "ROLE_RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_ERROR_FILE",
    ROUND,
    WORKER_CHANNEL,
    SHARDS,
];

/// Whoever sets one of these wants the flight recorder's dump after an error, however long that takes.
const DUMP_SETTINGS: [&str; 3] =
    ["TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];

/// What is the same for every worker in every round, and so is set before the standby imports anything.
pub fn constant(config: &Config, gloo_interface: Option<String>, keeper: &Path, shards_key: &str) -> Variables {
    let wants_dumps = DUMP_SETTINGS.iter().any(|name| env::var_os(name).is_some());
    let defaults = [
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", Some("1".into())),
        // After an error, NCCL's watchdog sleeps for four times this before it ends the worker: a minute by default.
        ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", (!wants_dumps).then(|| "500".into())),
        ("OMP_NUM_THREADS", (config.processes > 1).then(|| "1".into())),
        ("PYTHONUNBUFFERED", Some("1".into())),
        ("GLOO_SOCKET_IFNAME", gloo_interface),
    ];
    let unset = defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none());
    let mut variables: Variables = unset.filter_map(|(name, value)| Some((name, value?))).collect();
    variables.extend([
        ("LOCAL_WORLD_SIZE", config.processes.to_string()),
        // Unlike its path, this holds when the executable is replaced on disk.
        (EXECUTABLE, format!("/proc/{}/exe", std::process::id())),
        (KEEPER, keeper.display().to_string()),
        (SHARDS_KEY, shards_key.into()),
        ("ROLE_NAME", config.role.clone()),
        ("TORCHELASTIC_RUN_ID", config.run_id.clone()),
        (
            "TORCHELASTIC_SIGNALS_TO_HANDLE",
            Vec::from_iter(config.signals.iter().map(|signal| signal.as_str())).join(","),
        ),
    ]);
    variables
}

/// The names of all that differs between workers or rounds.
pub fn varying(config: &Config) -> Vec<&'static str> {
    VARYING.into_iter().chain(config.virtual_local_rank).chain(round_layout::varying()).collect()
}

pub fn for_worker(config: &Config, given: &Assignment, local_rank: u32, error_file: &Path, socket: &Path) -> Variables {
    let rank = given.first_rank.0 + local_rank;
    let values = [
        rank.to_string(),
        rank.to_string(),
        if config.virtual_local_rank.is_some() { 0 } else { local_rank }.to_string(),
        given.seat.to_string(),
        given.world_size.to_string(),
        given.world_size.to_string(),
        given.seats.to_string(),
        given.store.address.ip().to_string(),
        given.store.address.port().to_string(),
        if given.store.served { "True" } else { "False" }.into(),
        given.restarts.to_string(),
        given.max_restarts.to_string(),
        error_file.display().to_string(),
        given.round.to_string(),
        format!("{}:{local_rank}:{}", given.round, socket.display()),
        shards::address_in(given).map(|address| address.to_string()).unwrap_or_default(),
    ];
    let mut variables: Variables = VARYING.into_iter().zip(values).collect();
    variables.extend(env::var(BACKEND).map(|backend| (BACKEND, backend)));
    if let Some(visible_devices) = config.virtual_local_rank {
        let listed = env::var(visible_devices).ok();
        let device = listed.map(|all| all.split(',').nth(local_rank as usize).unwrap_or_default().trim().to_owned());
        variables.insert(visible_devices, device.unwrap_or_else(|| local_rank.to_string()));
    }
    variables
}

/// Whether the user wants rank 0 to host the store, for a library that opens one of its own.
pub fn store_is_opted_out() -> bool {
    env::var_os("TORCH_DISABLE_SHARE_RDZV_TCP_STORE").is_some_and(|value| value == "1")
}
