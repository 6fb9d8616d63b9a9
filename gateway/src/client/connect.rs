//! `acpgate connect`: a remote agent on stdio, for an editor that can only launch a command.

use std::io::{self, BufRead, Write};

use anyhow::Result;
use url::Url;

use super::bridge::{Bridge, Editor};
use super::remote::{Options, Remote};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The gateway, or one agent's endpoint on it [default: your own gateway on this machine]
    #[arg(env = "ACPGATE_URL")]
    url: Option<Url>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(Arguments { url, options }: Arguments) -> Result<()> {
    let (bridge, Editor { up, mut down }) =
        Bridge::new(Remote::find(url, &options)?, options.reconnect_for);
    std::thread::spawn(move || {
        let lines = io::stdin().lock().split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| {
            String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim().to_owned()
        });
        lines.filter(|line| !line.is_empty()).try_for_each(|line| up.blocking_send(line))
    });
    let writer = std::thread::spawn(move || {
        std::iter::from_fn(|| down.blocking_recv())
            .try_for_each(|lines| io::stdout().write_all(lines.as_bytes()))
    });
    let outcome = super::block_on(bridge.run());
    writer.join().ok();
    outcome
}
