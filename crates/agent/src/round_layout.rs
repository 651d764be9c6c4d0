//! What workers are told of their round as a whole: its hosts, its device types, and the strategy fitted to it.

use std::{fmt::Display, fs, io, path::Path};

use flexor_api::{
    env::{
        BACKEND, CROSS_VENDOR, DEVICE_TYPES, HOSTFILE, LAYER_SPLIT, PARALLEL_SIZES, PRECISION, PROCESS_MESHES,
        ROUND_LAYOUT_FILE, SHARDING, STRATEGY_FILE,
    },
    strategy::{Degrees, Fitted},
};
use flexor_rendezvous::{Rank, RoundLayout};
use serde_json::json;

use crate::worker_env::Variables;

/// The names of what [`publish`] may set.
pub fn varying() -> impl Iterator<Item = &'static str> {
    let of_round = [ROUND_LAYOUT_FILE, HOSTFILE, DEVICE_TYPES, CROSS_VENDOR, BACKEND];
    of_round.into_iter().chain([STRATEGY_FILE, PROCESS_MESHES, LAYER_SPLIT, SHARDING, PRECISION]).chain(PARALLEL_SIZES)
}

/// Writes the round's files into `folder`, and returns the variables of the pod that has `rank`.
pub fn publish(round_layout: &RoundLayout, rank: Rank, folder: &Path) -> io::Result<Variables> {
    let write = |name: &str, text: String| {
        let path = folder.join(name);
        fs::write(&path, text).map(|()| path.display().to_string())
    };
    let mut variables = Variables::from([
        (ROUND_LAYOUT_FILE, write("round_layout.json", json!(round_layout).to_string())?),
        (DEVICE_TYPES, words(&round_layout.device_types)),
    ]);
    if !round_layout.hosts.is_empty() {
        variables.insert(HOSTFILE, write("hostfile", hostfile(round_layout))?);
    }
    if round_layout.is_cross_vendor {
        variables.extend([(CROSS_VENDOR, "1".into()), (BACKEND, "gloo".into())]);
    }
    if let Some(strategy) = &round_layout.strategy {
        let fitted =
            strategy.document.fit(&round_layout.shapes).map_err(|misfit| io::Error::other(misfit.to_string()))?;
        variables.insert(STRATEGY_FILE, write("strategy.json", format!("{:#}\n", json!(fitted)))?);
        variables.extend(describe(&fitted, rank));
    }
    Ok(variables)
}

/// In FlagScale's form.
fn hostfile(round_layout: &RoundLayout) -> String {
    let line = |&(address, slots, pool): &(_, u32, usize)| {
        format!("{address} slots={slots} type={}\n", round_layout.device_types.get(pool).map_or("", String::as_str))
    };
    round_layout.hosts.iter().map(line).collect()
}

fn describe(fitted: &Fitted, rank: Rank) -> Variables {
    let five = |it: Degrees| [it.tensor, it.context, it.expert, it.data, it.pipeline];
    let name = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let mut variables =
        Variables::from([(SHARDING, name(json!(fitted.sharding))), (PRECISION, name(json!(fitted.precision)))]);
    let sizes = fitted.mesh_at(rank.0).into_iter().flat_map(five);
    variables.extend(PARALLEL_SIZES.into_iter().zip(sizes.map(|size| size.to_string())));
    let own_meshes: Option<Vec<_>> = fitted.pools.iter().map(|pool| pool.mesh.map(five)).collect();
    variables.extend(own_meshes.map(|meshes| (PROCESS_MESHES, words(&meshes.concat()))));
    variables.extend(fitted.layer_split.as_ref().map(|split| (LAYER_SPLIT, words(split))));
    variables
}

/// As a shell would split them into a flag's values.
fn words(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(" ")
}
