//! The benchmark: the gateway beside its peers, all in front of the scripted agent, in one run.
//! `docs/performance.md` describes each row.

mod client;
mod cluster;
mod flood;
mod real;
mod rows;
mod server;
mod usage;
mod workspace;

use std::collections::BTreeMap;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use rows::Trial;
use server::Contender;

#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    /// The table gives the median of this many interleaved rounds
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Run only these trials
    #[arg(long, value_delimiter = ',')]
    trials: Vec<Trial>,
    /// Run only these servers
    #[arg(long, value_delimiter = ',')]
    servers: Vec<Contender>,
    /// Be the official Rust server, on this port
    #[arg(long, hide = true)]
    official: Option<u16>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.official {
        Some(port) => tokio::runtime::Runtime::new()?.block_on(server::be_official(port)),
        // The driver leaves as much of the machine as it can to what it measures.
        None => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(run(options)),
    }
}

async fn run(options: Options) -> Result<()> {
    let (trials, contenders) = (or_all(options.trials), or_all(options.servers));
    let mut table: Vec<(&str, BTreeMap<Contender, Vec<f64>>)> = Vec::new();
    for round in 1..=options.rounds {
        for (trial, contender) in trials
            .iter()
            .flat_map(|trial| contenders.iter().map(move |contender| (trial, *contender)))
        {
            for (row, figure) in trial.run(contender).await? {
                eprintln!("round {round}, {contender}: {row}: {figure:.1}");
                let at = table.iter().position(|(known, _)| *known == row).unwrap_or_else(|| {
                    table.push((row, BTreeMap::new()));
                    table.len() - 1
                });
                table[at].1.entry(contender).or_default().push(figure);
            }
        }
    }

    println!(
        "| |{}",
        contenders.iter().map(|contender| format!(" {contender} |")).collect::<String>()
    );
    println!("|---|{}", "--:|".repeat(contenders.len()));
    for (row, mut figures) in table {
        let cell = |contender| match figures
            .get_mut(contender)
            .map(|figures| rows::percentile(figures, 50))
        {
            Some(figure) => format!(" {figure:.*} |", usize::from(figure < 20.0)),
            None => " |".into(),
        };
        println!("| {row} |{}", contenders.iter().map(cell).collect::<String>());
    }
    if trials.contains(&Trial::Workspace) {
        workspace::print_table(options.rounds).await?;
    }
    if trials.contains(&Trial::Cluster) {
        cluster::print_table(options.rounds).await?;
    }
    if trials.contains(&Trial::Real) {
        real::print_table(options.rounds).await?;
    }
    Ok(())
}

fn or_all<T: ValueEnum>(chosen: Vec<T>) -> Vec<T> {
    if chosen.is_empty() { T::value_variants().to_vec() } else { chosen }
}
