//! Fits a strategy to one round.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Degree, Kernel, Mesh, Precision, Sharding, Strategy, Variant};

/// One pool's part of a round.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The pool's name.
    pub pool: String,
    /// Its workers.
    pub ranks: u32,
    /// The workers in each of its pods or, if those differ, their greatest common divisor.
    pub per_pod: u32,
}

/// A strategy with every default and every `auto` filled in. Workers find it as JSON in `FLEXOR_STRATEGY_FILE`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "the other fields are as in a strategy")]
pub struct Fitted {
    pub version: u32,
    /// The whole round's. `None` if the pools' own meshes differ in more than their number of stages.
    pub mesh: Option<Degrees>,
    pub sharding: Sharding,
    pub precision: Precision,
    pub activation_checkpointing: bool,
    pub compile: bool,
    pub kernels: Vec<Kernel>,
    pub layers: Option<u32>,
    pub layer_split: Option<Vec<u32>>,
    /// In rank order.
    pub pools: Vec<FittedPool>,
    /// What it was fitted from.
    pub document: Strategy,
}

/// One pool in a [`Fitted`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "the names say it")]
pub struct FittedPool {
    pub name: String,
    pub first_rank: u32,
    pub ranks: u32,
    /// Its own mesh, if the strategy gives it one.
    pub mesh: Option<Degrees>,
}

/// A mesh with no `auto`. Ranks count through `tensor` first, then `context`, `data` and `pipeline`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[expect(missing_docs, reason = "the fields are as in a mesh")]
pub struct Degrees {
    pub data: u32,
    pub tensor: u32,
    pub pipeline: u32,
    pub expert: u32,
    pub context: u32,
}

/// Why a strategy does not fit a round: one reason for each of its variants.
#[derive(Clone, Debug, PartialEq)]
pub struct FitError(Vec<Mismatch>);

/// Why one variant does not fit. A search produces many of these, so the text is built only in `fmt`.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Mismatch {
    Product { mesh: Mesh, ranks: u32 },
    TensorLeavesPod { tensor: u32, per_pod: u32 },
    Experts { expert: u32, among: u32 },
    Stages { pipeline: u32, split: usize },
    Layers { pipeline: u32, layers: u32 },
    OtherPools { named: Vec<String>, actual: Vec<String> },
    InPool(String, Box<Mismatch>),
}

impl Shape {
    /// The shape of pods that run so many workers each.
    pub fn of(pool: &str, pods: impl IntoIterator<Item = u32>) -> Self {
        let mut shape = Self { pool: pool.into(), ranks: 0, per_pod: 0 };
        pods.into_iter().for_each(|processes| shape.add_pod(processes));
        shape
    }

    pub(super) fn add_pod(&mut self, processes: u32) {
        self.ranks = self.ranks.saturating_add(processes);
        self.per_pod = greatest_common_divisor(self.per_pod, processes);
    }
}

impl Strategy {
    /// The first of its variants that fits `shapes`, which are in rank order.
    pub fn fit(&self, shapes: &[Shape]) -> Result<Fitted, FitError> {
        let mut mismatches = Vec::new();
        for variant in self.variants() {
            match variant.meshes(self.layers, shapes) {
                Ok(meshes) => return Ok(self.fitted(variant, &meshes, shapes)),
                Err(mismatch) => mismatches.push(mismatch),
            }
        }
        Err(FitError(mismatches))
    }

    fn fitted(&self, variant: Variant, meshes: &[Degrees], shapes: &[Shape]) -> Fitted {
        let pipeline = meshes.iter().map(|mesh| mesh.pipeline).sum();
        let mut whole_meshes = meshes.iter().map(|&mesh| Degrees { pipeline, ..mesh });
        let mut next_rank = 0;
        let pool = |(index, &Shape { ref pool, ranks, .. }): (usize, &Shape)| {
            next_rank += ranks;
            let mesh = variant.pools.as_ref().map(|_| meshes[index]);
            FittedPool { name: pool.clone(), first_rank: next_rank - ranks, ranks, mesh }
        };
        let layer_split = variant.whole_split();
        Fitted {
            version: self.version,
            mesh: whole_meshes.next().filter(|first| whole_meshes.all(|other| other == *first)),
            sharding: variant.sharding.unwrap_or_default(),
            precision: variant.precision.unwrap_or_default(),
            activation_checkpointing: variant.activation_checkpointing.unwrap_or(false),
            compile: variant.compile.unwrap_or(false),
            layers: self.layers.or(layer_split.as_ref().map(|split| split.iter().sum())),
            layer_split,
            pools: shapes.iter().enumerate().map(pool).collect(),
            kernels: variant.kernels.unwrap_or_default(),
            document: self.clone(),
        }
    }
}

impl Fitted {
    /// The mesh of the pool that has `rank`, with the stages of all pools.
    pub fn mesh_at(&self, rank: u32) -> Option<Degrees> {
        let pipeline = self.pools.iter().filter_map(|pool| Some(pool.mesh?.pipeline)).sum();
        let own = || self.pools.iter().rfind(|pool| pool.first_rank <= rank)?.mesh;
        self.mesh.or_else(|| Some(Degrees { pipeline, ..own()? }))
    }
}

impl Variant {
    /// The one mesh over all `shapes`, or one for each.
    pub(super) fn meshes(&self, layers: Option<u32>, shapes: &[Shape]) -> Result<Vec<Degrees>, Mismatch> {
        let meshes = match &self.pools {
            None => {
                let ranks = shapes.iter().map(|shape| shape.ranks).fold(0, u32::saturating_add);
                let per_pod = shapes.iter().map(|shape| shape.per_pod).fold(0, greatest_common_divisor);
                vec![self.mesh.unwrap_or_default().fit(ranks, per_pod)?]
            }
            Some(pools) if !pools.keys().eq(shapes.iter().map(|shape| &shape.pool)) => {
                let actual = shapes.iter().map(|shape| shape.pool.clone()).collect();
                return Err(Mismatch::OtherPools { named: pools.keys().cloned().collect(), actual });
            }
            Some(_) => {
                let own =
                    |shape: &Shape| self.own_mesh(shape).map_err(|it| Mismatch::InPool(shape.pool.clone(), it.into()));
                shapes.iter().filter_map(|shape| own(shape).transpose()).collect::<Result<_, _>>()?
            }
        };
        let pipeline = meshes.iter().map(|mesh| mesh.pipeline).fold(0, u32::saturating_add);
        check_stages(pipeline, self.layer_split.as_deref()).and(check_layers(pipeline, layers)).map(|()| meshes)
    }

    /// The stages that one pool has to itself, or `None` if its shape rules the variant out, whatever the others are.
    pub(super) fn own_stages(&self, shape: &Shape) -> Option<u32> {
        let tensor = self.mesh.and_then(|mesh| mesh.tensor?.fixed()).unwrap_or(1);
        let own = self.own_mesh(shape).ok().filter(|_| shape.per_pod.is_multiple_of(tensor))?;
        Some(own.map_or(0, |mesh| mesh.pipeline))
    }

    /// An upper bound on the ranks of a round that fits, given that no pod has more workers than `per_pod`.
    pub(super) fn max_ranks(&self, layers: Option<u32>, per_pod: Option<u32>) -> u64 {
        let stages = self.layer_split.as_ref().map(|split| split.len() as u32).or(layers);
        let factors = self.mesh.unwrap_or_default().factors().into_iter().zip([None, per_pod, stages, None]);
        let maximum = factors.map(|((_, degree), maximum)| degree.fixed().or(maximum).map_or(u64::MAX, u64::from));
        maximum.fold(1, u64::saturating_mul)
    }

    /// The mesh that it gives one pool alone, if any.
    fn own_mesh(&self, shape: &Shape) -> Result<Option<Degrees>, Mismatch> {
        let Some(pool) = self.pools.as_ref().and_then(|pools| pools.get(&shape.pool)) else { return Ok(None) };
        let mesh = pool.mesh.unwrap_or_default().fit(shape.ranks, shape.per_pod)?;
        check_stages(mesh.pipeline, pool.layer_split.as_deref()).map(|()| Some(mesh))
    }
}

impl Mesh {
    fn fit(self, ranks: u32, per_pod: u32) -> Result<Degrees, Mismatch> {
        let factors = self.factors().map(|(_, degree)| degree.fixed());
        let left = u32::try_from(self.min_ranks()).ok().and_then(|minimum| ranks.checked_div(minimum)).unwrap_or(0);
        let [data, tensor, pipeline, context] = factors.map(|fixed| fixed.unwrap_or(left));
        if ranks == 0 || [data, tensor, pipeline, context].into_iter().try_fold(1, u32::checked_mul) != Some(ranks) {
            return Err(Mismatch::Product { mesh: self, ranks });
        }
        if !per_pod.is_multiple_of(tensor) {
            return Err(Mismatch::TensorLeavesPod { tensor, per_pod });
        }
        let expert = self.expert.unwrap_or(1);
        check_experts(expert, data * context).map(|()| Degrees { data, tensor, pipeline, expert, context })
    }

    /// The product of its fixed dimensions.
    fn min_ranks(&self) -> u128 {
        self.factors().iter().filter_map(|(_, degree)| degree.fixed()).map(u128::from).product()
    }
}

pub(super) fn check_stages(pipeline: u32, split: Option<&[u32]>) -> Result<(), Mismatch> {
    match split {
        Some(split) if split.len() != pipeline as usize => Err(Mismatch::Stages { pipeline, split: split.len() }),
        _ => Ok(()),
    }
}

pub(super) fn check_layers(pipeline: u32, layers: Option<u32>) -> Result<(), Mismatch> {
    layers.filter(|&layers| layers < pipeline).map_or(Ok(()), |layers| Err(Mismatch::Layers { pipeline, layers }))
}

pub(super) fn check_experts(expert: u32, among: u32) -> Result<(), Mismatch> {
    if among.is_multiple_of(expert) { Ok(()) } else { Err(Mismatch::Experts { expert, among }) }
}

pub(super) fn greatest_common_divisor(one: u32, other: u32) -> u32 {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}

impl fmt::Display for FitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, mismatch)| match index.checked_sub(1) {
            None => write!(f, "{mismatch}"),
            Some(index) => write!(f, "; in alternatives[{index}], {mismatch}"),
        })
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product { mesh, ranks } => {
                let factors = mesh.factors();
                let named = factors.iter().filter_map(|(name, degree)| Some((name, degree.fixed()?)));
                let terms = Vec::from_iter(named.filter(|it| it.1 != 1).map(|(name, size)| format!("{name} {size}")));
                let sum = match terms.len() {
                    0 => "a mesh of 1".into(),
                    1 => terms.concat(),
                    _ => format!("{} = {}", terms.join(" x "), mesh.min_ranks()),
                };
                let has_auto = factors.iter().any(|(_, degree)| *degree == Degree::Auto);
                write!(f, "{sum} {} the number of ranks, {ranks}", if has_auto { "does not divide" } else { "is not" })
            }
            Self::TensorLeavesPod { tensor, per_pod } => write!(
                f,
                "tensor {tensor} does not divide the number of workers in a pod, {per_pod}, and its groups stay in one"
            ),
            Self::Experts { expert, among } => write!(f, "expert {expert} does not divide data x context = {among}"),
            Self::Stages { pipeline, split } => {
                write!(f, "pipeline is {pipeline}, and layerSplit has {split} entries: it needs one for each stage")
            }
            Self::Layers { pipeline, layers } => write!(f, "pipeline {pipeline} has more stages than {layers} layers"),
            Self::OtherPools { named, actual } => {
                write!(f, "`pools` names {}, and the job's pools are {}", named.join(", "), actual.join(", "))
            }
            Self::InPool(pool, mismatch) => write!(f, "in pool {pool}, {mismatch}"),
        }
    }
}
