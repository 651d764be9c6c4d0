//! Strategies: how a model is spread over the ranks of a round, at any size.
//!
//! A [`Strategy`] is what users write. Fitting it to the [`Shape`]s of a round gives each `auto` its number, and
//! [`AllowedSizes`] finds the rounds that it fits. The doc comments here are what `kubectl explain` prints.

mod check;
mod fit;
mod sizes;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::BTreeMap};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub use self::{
    fit::{Degrees, FitError, Fitted, FittedPool, Shape},
    sizes::{AllowedSizes, PoolRange},
};

const MAX_ALTERNATIVES: usize = 16;

/// How the model is spread over the ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Strategy {
    /// The version of this format.
    #[schemars(extend("enum" = [1]))]
    pub version: u32,

    /// The variant that is tried first.
    #[serde(flatten)]
    pub variant: Variant,

    /// How many layers the model has. A `layerSplit` must add up to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100_000))]
    pub layers: Option<u32>,

    /// Variants for sizes that the main one does not fit. The first that fits is used. Each inherits the keys that it
    /// leaves out, but `mesh`, `pools` and `layerSplit` only if it sets neither `mesh` nor `pools`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_ALTERNATIVES))]
    pub alternatives: Option<Vec<Variant>>,
}

/// One way to spread the model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Variant {
    /// How many ranks each kind of parallelism has. Default: data parallelism alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mesh: Option<Mesh>,

    /// What is sharded across the data-parallel ranks: nothing, the optimizer's state (`zero1`), everything
    /// (`fsdp`), or everything within each pod (`hsdp`). Default: `none`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharding: Option<Sharding>,

    /// What the model computes in. Its weights stay as they are. Default: `fp32`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,

    /// Whether layers compute their activations again in the backward pass. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activation_checkpointing: Option<bool>,

    /// Whether to use torch.compile. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile: Option<bool>,

    /// Which of Flexor's kernels replace the model's own. Default: none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2))]
    pub kernels: Option<Vec<Kernel>>,

    /// The layers of each pipeline stage. Default: in proportion to the stages' speed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024), inner(range(min = 1, max = 100_000)))]
    pub layer_split: Option<Vec<u32>>,

    /// Instead of `mesh`: a mesh for each of the job's pools, whose stages follow one another in one pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1, "maxProperties" = 16))]
    pub pools: Option<BTreeMap<String, PoolStages>>,
}

/// One pool's part of the pipeline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolStages {
    /// The mesh over this pool's ranks. Default: one stage, with data parallelism alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mesh: Option<Mesh>,

    /// The layers of each of this pool's stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024), inner(range(min = 1, max = 100_000)))]
    pub layer_split: Option<Vec<u32>>,
}

/// A mesh has data x tensor x pipeline x context ranks. One of the first three may be `auto`, for the remaining ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Mesh {
    /// Copies of the model that take different samples. Default: `auto`, or 1 if another is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Degree>,

    /// Ranks that divide each layer. They are always in one pod. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor: Option<Degree>,

    /// Stages that divide the layers. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline: Option<Degree>,

    /// Ranks that divide the experts. It takes no more ranks, and must divide data x context. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub expert: Option<u32>,

    /// Ranks that divide each sequence, for scripts that do that themselves. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub context: Option<u32>,
}

/// The size of one dimension of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Degree {
    /// The ranks that are left.
    Auto,
    /// This many.
    #[serde(untagged)]
    Fixed(u32),
}

/// What is sharded across the data-parallel ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Sharding {
    #[default]
    None,
    Zero1,
    Fsdp,
    Hsdp,
}

/// What the model computes in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Precision {
    #[default]
    Fp32,
    Bf16,
    Fp16,
}

/// One of Flexor's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Kernel {
    Attention,
    Moe,
    #[serde(rename = "moe_fp8")]
    MoeFp8,
}

impl Strategy {
    /// Its main variant and then its alternatives, each with the keys that it inherits.
    fn variants(&self) -> impl Iterator<Item = Variant> {
        let complete = |other: &Variant| {
            let other = other.clone();
            let mut first = self.variant.clone();
            if other.mesh.is_some() || other.pools.is_some() {
                first.mesh = None;
                first.pools = None;
                first.layer_split = None;
            }
            Variant {
                mesh: other.mesh.or(first.mesh),
                sharding: other.sharding.or(first.sharding),
                precision: other.precision.or(first.precision),
                activation_checkpointing: other.activation_checkpointing.or(first.activation_checkpointing),
                compile: other.compile.or(first.compile),
                kernels: other.kernels.or(first.kernels),
                layer_split: other.layer_split.or(first.layer_split),
                pools: other.pools.or(first.pools),
            }
        };
        std::iter::once(&self.variant).chain(self.alternatives.iter().flatten().take(MAX_ALTERNATIVES)).map(complete)
    }
}

impl Variant {
    /// The layers of all stages, if they are given. Pools are ranked in the order of their names.
    fn whole_split(&self) -> Option<Vec<u32>> {
        let of_pools =
            || self.pools.as_ref()?.values().map(|pool| pool.layer_split.clone()).collect::<Option<Vec<_>>>();
        self.layer_split.clone().or_else(|| Some(of_pools()?.concat()))
    }
}

impl Mesh {
    /// The dimensions whose product is the number of ranks, with defaults filled in.
    fn factors(&self) -> [(&'static str, Degree); 4] {
        let tensor = self.tensor.unwrap_or(Degree::Fixed(1));
        let pipeline = self.pipeline.unwrap_or(Degree::Fixed(1));
        let data = if [tensor, pipeline].contains(&Degree::Auto) { Degree::Fixed(1) } else { Degree::Auto };
        let context = Degree::Fixed(self.context.unwrap_or(1));
        [("data", self.data.unwrap_or(data)), ("tensor", tensor), ("pipeline", pipeline), ("context", context)]
    }
}

impl Degree {
    fn fixed(self) -> Option<u32> {
        if let Self::Fixed(number) = self { Some(number) } else { None }
    }
}

impl JsonSchema for Degree {
    fn schema_name() -> Cow<'static, str> {
        "Degree".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": "^auto$", "minimum": 1, "maximum": 1_000_000})
    }
}
