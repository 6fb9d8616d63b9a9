//! `acpgate connect`: a remote agent on stdio, for an editor that can only launch a command.

use std::io::{self, BufRead, Write};
use std::path::PathBuf;

use anyhow::Result;
use futures_util::future::OptionFuture;
use url::Url;

use super::bridge::{Bridge, Editor};
use super::mirror::Mirror;
use super::remote::{Options, Remote};
use super::rest::Rest;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The gateway, or one agent's endpoint on it [default: your own gateway on this machine]
    #[arg(env = "ACPGATE_URL")]
    url: Option<Url>,
    /// Upload this folder's changes before each turn, and bring the agent's back after it
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(Arguments { url, dir, options }: Arguments) -> Result<()> {
    let remote = Remote::find(url, options.agent.as_deref(), &options.login)?;
    let (bridge, editor) = Bridge::new(remote.clone(), options.reconnect_for);
    let (Editor { up, mut down }, mirroring) = match dir {
        Some(dir) => {
            let (editor, work) =
                Mirror::new(&dir, Rest::new(remote, options.reconnect_for)?)?.before(editor);
            (editor, Some(work))
        }
        None => (editor, None),
    };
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
    let outcome =
        super::block_on(async { tokio::join!(bridge.run(), OptionFuture::from(mirroring)).0 });
    writer.join().ok();
    outcome
}
