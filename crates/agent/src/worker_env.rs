//! The workers' environment: torchrun's variables, Flexor's own, and the files that describe a round.
//!
//! torchrun's are those of `torch/distributed/elastic/agent/server`. A variable that differs between workers or rounds
//! must be listed in [`varying_names`], so that the standby keeps no import that has read it.

use std::{collections::BTreeMap, env, fmt::Display, fs, io, path::Path};

use flexor_api::{
    env::{
        BACKEND, CROSS_VENDOR, DEVICE_TYPES, EXECUTABLE, HOSTFILE, JOINING, KEEPER, LAUNCH, LAYER_SPLIT,
        PARALLEL_SIZES, PRECISION, PROCESS_MESHES, ROUND, ROUND_LAYOUT_FILE, SHARDING, SHARDS, SHARDS_KEY,
        STRATEGY_FILE, WORKER_CHANNEL,
    },
    strategy::{Degrees, Fitted},
};
use flexor_rendezvous::{Assignment, Rank, RoundLayout};
use serde_json::json;

use crate::{config::Config, shards};

pub type Variables = BTreeMap<&'static str, String>;

/// What [`for_worker`] sets.
const WORKER_VARIABLES: [&str; 15] = [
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
    SHARDS,
];
/// What [`for_round`] may set, with [`PARALLEL_SIZES`].
const ROUND_VARIABLES: [&str; 10] = [
    ROUND_LAYOUT_FILE,
    HOSTFILE,
    DEVICE_TYPES,
    CROSS_VENDOR,
    BACKEND,
    STRATEGY_FILE,
    PROCESS_MESHES,
    LAYER_SPLIT,
    SHARDING,
    PRECISION,
];
/// A user who sets one of these wants the flight recorder's dump after an error, however long that takes.
const DUMP_SETTINGS: [&str; 3] =
    ["TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];

/// What is the same for every worker in every round, and so is set before the standby imports anything.
///
/// `launch` counts the calls of torchrun that the pod's command has finished before this one.
pub fn for_pod(
    config: &Config,
    launch: u32,
    gloo_interface: Option<String>,
    keeper_socket: &Path,
    shards_key: &str,
) -> Variables {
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

    let signals = Vec::from_iter(config.signals.iter().map(|signal| signal.as_str()));
    variables.extend([
        ("LOCAL_WORLD_SIZE", config.processes.to_string()),
        ("ROLE_NAME", config.role.clone()),
        ("TORCHELASTIC_RUN_ID", config.run_id.clone()),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", signals.join(",")),
        // Unlike the executable's path, this still works when the file is replaced on disk.
        (EXECUTABLE, format!("/proc/{}/exe", std::process::id())),
        (KEEPER, keeper_socket.display().to_string()),
        (LAUNCH, launch.to_string()),
        (SHARDS_KEY, shards_key.into()),
    ]);
    variables
}

/// What describes a round as a whole: its hosts, its device types, and the strategy fitted to it.
///
/// It writes the files that these variables name into `folder`. `first_rank` is this pod's.
pub fn for_round(layout: &RoundLayout, first_rank: Rank, folder: &Path) -> io::Result<Variables> {
    let write = |name: &str, text: String| {
        let path = folder.join(name);
        fs::write(&path, text).map(|()| path.display().to_string())
    };
    let mut variables = Variables::from([
        (ROUND_LAYOUT_FILE, write("round_layout.json", json!(layout).to_string())?),
        (DEVICE_TYPES, space_separated(&layout.device_types)),
    ]);
    if !layout.hosts.is_empty() {
        variables.insert(HOSTFILE, write("hostfile", hostfile(layout))?);
    }
    if layout.is_cross_vendor {
        variables.extend([(CROSS_VENDOR, "1".into()), (BACKEND, "gloo".into())]);
    }
    if let Some(strategy) = &layout.strategy {
        let fitted = strategy.document.fit(&layout.shapes).map_err(|misfit| io::Error::other(misfit.to_string()))?;
        variables.insert(STRATEGY_FILE, write("strategy.json", format!("{:#}\n", json!(fitted)))?);
        variables.extend(for_strategy(&fitted, first_rank));
    }
    Ok(variables)
}

/// What gives one worker its place in a round, or in a health check.
pub fn for_worker(config: &Config, assignment: &Assignment, local_rank: u32, error_file: &Path) -> Variables {
    let mut variables = for_seat(assignment, local_rank);
    variables.extend([
        ("LOCAL_RANK", if config.virtual_local_rank.is_some() { 0 } else { local_rank }.to_string()),
        ("TORCHELASTIC_ERROR_FILE", error_file.display().to_string()),
    ]);
    debug_assert!(variables.keys().all(|name| WORKER_VARIABLES.contains(name)));

    // The standby runs without the pod's value, since a round may override it.
    variables.extend(env::var(BACKEND).map(|backend| (BACKEND, backend)));
    if let Some(visible_devices) = config.virtual_local_rank {
        let listed = env::var(visible_devices).ok();
        let device = listed.map(|all| all.split(',').nth(local_rank as usize).unwrap_or_default().trim().to_owned());
        variables.insert(visible_devices, device.unwrap_or_else(|| local_rank.to_string()));
    }
    variables
}

/// The part of that which changes when a running worker joins another round.
pub fn for_seat(assignment: &Assignment, local_rank: u32) -> Variables {
    let rank = assignment.first_rank.0 + local_rank;
    let store = assignment.store;
    Variables::from([
        ("RANK", rank.to_string()),
        ("ROLE_RANK", rank.to_string()),
        ("GROUP_RANK", assignment.seat.to_string()),
        ("WORLD_SIZE", assignment.world_size.to_string()),
        ("ROLE_WORLD_SIZE", assignment.world_size.to_string()),
        ("GROUP_WORLD_SIZE", assignment.seats.to_string()),
        ("MASTER_ADDR", store.address.ip().to_string()),
        ("MASTER_PORT", store.address.port().to_string()),
        ("TORCHELASTIC_USE_AGENT_STORE", if store.served { "True" } else { "False" }.into()),
        ("TORCHELASTIC_RESTART_COUNT", assignment.restarts.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", assignment.max_restarts.to_string()),
        (ROUND, assignment.round.to_string()),
        (SHARDS, shards::queue_address(assignment).to_string()),
    ])
}

/// The names of all variables that differ between workers or rounds.
pub fn varying_names(config: &Config) -> Vec<&'static str> {
    let per_worker = WORKER_VARIABLES.into_iter().chain([WORKER_CHANNEL, JOINING]).chain(config.virtual_local_rank);
    per_worker.chain(ROUND_VARIABLES).chain(PARALLEL_SIZES).collect()
}

/// Whether the user wants rank 0 to host the store, for a library that opens one of its own.
pub fn is_agent_store_disabled() -> bool {
    env::var_os("TORCH_DISABLE_SHARE_RDZV_TCP_STORE").is_some_and(|value| value == "1")
}

fn for_strategy(fitted: &Fitted, rank: Rank) -> Variables {
    let in_order = |mesh: Degrees| [mesh.tensor, mesh.context, mesh.expert, mesh.data, mesh.pipeline];
    let name = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let mut variables =
        Variables::from([(SHARDING, name(json!(fitted.sharding))), (PRECISION, name(json!(fitted.precision)))]);
    let sizes = fitted.mesh_at(rank.0).into_iter().flat_map(in_order);
    variables.extend(PARALLEL_SIZES.into_iter().zip(sizes.map(|size| size.to_string())));
    let pool_meshes: Option<Vec<_>> = fitted.pools.iter().map(|pool| pool.mesh.map(in_order)).collect();
    variables.extend(pool_meshes.map(|meshes| (PROCESS_MESHES, space_separated(&meshes.concat()))));
    variables.extend(fitted.layer_split.as_ref().map(|split| (LAYER_SPLIT, space_separated(split))));
    variables
}

/// In FlagScale's format.
fn hostfile(layout: &RoundLayout) -> String {
    let line = |&(address, slots, pool): &(_, u32, usize)| {
        format!("{address} slots={slots} type={}\n", layout.device_types.get(pool).map_or("", String::as_str))
    };
    layout.hosts.iter().map(line).collect()
}

/// A shell splits this into the values of a flag.
fn space_separated(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(" ")
}
