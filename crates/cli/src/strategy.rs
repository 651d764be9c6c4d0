//! `flexor strategy`: reads strategies and fits them, for people and for the Python package.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand, value_parser};
use flexor_api::{
    Strategy,
    env::ROUND_LAYOUT_FILE,
    manifest,
    strategy::{AllowedSizes, PoolRange, Shape},
};
use flexor_rendezvous::{DEFAULT_POOL, MAX_PODS, MAX_PROCESSES, RoundLayout};
use serde_json::{Value, json};

use crate::checkpoint;

#[derive(Subcommand)]
pub enum Command {
    /// Print a strategy as YAML
    Show(StrategyInput),
    /// Print as JSON what workers would get in a round of some size
    Fit {
        #[command(flatten)]
        input: StrategyInput,
        #[command(flatten)]
        size: Size,
    },
    /// Fit a strategy to the round of the calling worker. The answer is JSON, also for an error
    #[command(hide = true)]
    Resolve {
        #[command(flatten)]
        input: StrategyInput,
        #[command(flatten)]
        size: Size,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct StrategyInput {
    /// A YAML or JSON file, or - for standard input
    file: Option<PathBuf>,
    /// Use the strategy of the latest checkpoint in this path
    #[arg(long, value_name = "PATH")]
    checkpoint: Option<String>,
}

#[derive(Args)]
pub struct Size {
    /// The pods of each pool
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_PODS.into()))]
    pods: u32,
    /// The workers in each pod
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_PROCESSES.into()))]
    processes: u32,
}

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Show(input) => print!("{}", serde_saphyr::to_string(&input.require().await?)?),
        Command::Fit { input, size } => {
            let strategy = input.require().await?;
            let (shapes, sizes) = size.round(strategy.variant.pools.iter().flat_map(|pools| pools.keys()));
            sizes.check(&strategy).map_err(|why| anyhow!(why))?;
            println!("{:#}", json!(strategy.fit(&shapes).map_err(|misfit| anyhow!("{misfit}"))?));
        }
        Command::Resolve { input, size } => {
            let answer = resolve(&input, &size).await;
            println!("{}", answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")})));
        }
    }
    Ok(())
}

/// The other end is `flexor/strategy/_command.py`.
async fn resolve(input: &StrategyInput, size: &Size) -> Result<Value> {
    let Some(strategy) = input.read().await? else { return Ok(json!({})) };
    let (shapes, sizes) = match env::var_os(ROUND_LAYOUT_FILE) {
        Some(file) => {
            let round_layout: RoundLayout =
                serde_json::from_slice(&fs::read(file).context("cannot read the round's pools")?)?;
            (round_layout.shapes, round_layout.sizes)
        }
        None => size.round([]),
    };
    Ok(match strategy.fit(&shapes) {
        Ok(fitted) => json!({"fitted": fitted}),
        Err(misfit) => match sizes.check(&strategy) {
            Ok(()) => {
                json!({"error": format!("the strategy does not fit this round: {misfit}"), "fitsAnother": strategy})
            }
            Err(why) => json!({"error": why, "fitsNone": true}),
        },
    })
}

impl StrategyInput {
    async fn read(&self) -> Result<Option<Strategy>> {
        if let Some(path) = &self.checkpoint {
            return Ok(flexor_agent::stored_strategy(path).await?);
        }
        let read = |file: &PathBuf| {
            let name = if file == "-" { String::new() } else { format!(" {}", file.display()) };
            manifest::read_strategy(file).map_err(|error| anyhow!("cannot use the strategy{name}: {error}"))
        };
        self.file.as_ref().map(read).transpose()
    }

    /// For people, who may name a Trainer's `output_dir`, and who get an error if there is no strategy.
    async fn require(mut self) -> Result<Strategy> {
        if let Some(path) = &mut self.checkpoint {
            *path = checkpoint::locate(path).await?;
        }
        self.read().await?.context("there is no checkpoint there, or the latest has no strategy: check the path")
    }
}

impl Size {
    /// The round and the sizes of a job that has exactly this size in each of `pools`, or in its only pool.
    fn round<'a>(&self, pools: impl IntoIterator<Item = &'a String>) -> (Vec<Shape>, AllowedSizes) {
        let mut names = Vec::from_iter(pools.into_iter().map(String::as_str));
        names.extend(names.is_empty().then_some(DEFAULT_POOL));
        let Self { pods, processes } = *self;
        let shapes = names.iter().map(|name| Shape::of(name, (0..pods).map(|_| processes))).collect();
        let supply =
            |name: &str| PoolRange { pool: name.into(), minimum: pods, maximum: pods, processes: vec![processes] };
        (shapes, AllowedSizes { pools: names.into_iter().map(supply).collect(), unit: 1 })
    }
}
