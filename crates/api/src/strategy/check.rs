//! Checks a strategy for mistakes that do not depend on the job's size.

use serde_json::{Value, json};

use super::{
    Degree, Mesh, Strategy, Variant,
    fit::{check_experts, check_layers, check_stages},
};
use crate::{Problem, validate};

/// The largest strategy, as JSON. Each heartbeat carries it.
const MAX_BYTES: usize = 16 << 10;

impl Strategy {
    /// Checks a parsed document, and converts it.
    pub fn from_value(mut value: Value) -> Result<Self, Vec<Problem>> {
        validate::strategy(&mut value)?;
        let strategy: Self = serde_json::from_value(value).map_err(|error| vec![Problem::at("", error)])?;
        let problems = strategy.problems();
        if problems.is_empty() { Ok(strategy) } else { Err(problems) }
    }

    /// The mistakes that the schema cannot detect.
    pub fn problems(&self) -> Vec<Problem> {
        if json!(self).to_string().len() > MAX_BYTES {
            return vec![Problem::at(
                "",
                "it is over 16 KiB as JSON: list fewer alternatives, or leave layerSplit out",
            )];
        }
        let paths = std::iter::once(String::new()).chain((0..).map(|index| format!("alternatives[{index}]")));
        let problems =
            self.variants().zip(paths).map(|(variant, path)| Some(variant.check(self.layers).err()?.within(&path)));
        problems.flatten().collect()
    }
}

impl Variant {
    fn check(&self, layers: Option<u32>) -> Result<(), Problem> {
        match &self.pools {
            None => self.mesh.unwrap_or_default().check(self.layer_split.as_deref())?,
            Some(_) if self.mesh.is_some() => return Err(Problem::at("mesh", "`pools` takes its place: remove one")),
            Some(pools) => {
                for (name, pool) in pools {
                    let verdict = pool.mesh.unwrap_or_default().check(pool.layer_split.as_deref());
                    verdict.map_err(|problem| problem.within(&format!("pools.{name}")))?;
                }
                let split = pools.values().filter(|pool| pool.layer_split.is_some()).count();
                if split > 0 && (split < pools.len() || self.layer_split.is_some()) {
                    return Err(Problem::at("pools", "give each pool a layerSplit, or give one for all stages"));
                }
            }
        }
        if let Some(pipeline) = self.fixed_stages() {
            check_stages(pipeline, self.layer_split.as_deref()).map_err(|why| Problem::at("layerSplit", why))?;
            check_layers(pipeline, layers).map_err(|why| Problem::at("layers", why))?;
        }
        let (Some(split), Some(layers)) = (self.whole_split(), layers) else { return Ok(()) };
        let sum: u64 = split.iter().copied().map(u64::from).sum();
        if sum != u64::from(layers) {
            let terms = Vec::from_iter(split.iter().map(u32::to_string)).join(" + ");
            let field = if self.layer_split.is_some() { "layerSplit" } else { "pools" };
            return Err(Problem::at(
                field,
                format!("{terms} = {sum} layers, and `layers` is {layers}: make them agree"),
            ));
        }
        Ok(())
    }

    fn fixed_stages(&self) -> Option<u32> {
        let stages = |mesh: Option<Mesh>| mesh.and_then(|mesh| mesh.pipeline).map_or(Some(1), Degree::fixed);
        let Some(pools) = &self.pools else { return stages(self.mesh) };
        pools.values().try_fold(0u32, |sum, pool| sum.checked_add(stages(pool.mesh)?))
    }
}

impl Mesh {
    fn check(&self, split: Option<&[u32]>) -> Result<(), Problem> {
        let factors = self.factors();
        let autos = Vec::from_iter(factors.iter().filter(|(_, degree)| *degree == Degree::Auto).map(|(name, _)| *name));
        if autos.len() > 1 {
            return Err(Problem::at("mesh", format!("{} are `auto`: give all but one a number", autos.join(" and "))));
        }
        let [data, _, pipeline, context] = factors.map(|(_, degree)| degree.fixed());
        if let Some(among) = data.zip(context).and_then(|(data, context)| data.checked_mul(context)) {
            check_experts(self.expert.unwrap_or(1), among).map_err(|why| Problem::at("mesh", why))?;
        }
        pipeline.map_or(Ok(()), |pipeline| check_stages(pipeline, split).map_err(|why| Problem::at("layerSplit", why)))
    }
}
