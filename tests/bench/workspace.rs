//! Upload, diff and download of a workspace, beside plain tar and git on the same files.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use acpgate_tests::{Gateway, Transport};
use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::rows::percentile;
use crate::usage;

const STEPS: [&str; 3] = ["Upload", "Diff", "Download"];
const COMMIT: &str = "git init -q; git add -A; git -c gc.auto=0 -c user.name=a -c user.email=a@example.com commit -qm first";

pub(crate) async fn print_table(rounds: usize) -> Result<()> {
    println!(
        "\n| | Plain, ms | acpgate, ms | Ratio | Peak in the sandbox, MiB | Gateway's growth, MiB |\n|---|--:|--:|--:|--:|--:|"
    );
    for files in [1_000, 50_000] {
        let (scratch, gateway) = (tempfile::tempdir()?, Gateway::start("").await);
        let scratch = scratch.path();
        (0..files).try_for_each(|number| write(&scratch.join("source"), number, 0))?;
        shell(scratch, "tar -C source -cf in.tar .; rm -r source")?;
        let before = usage::rss_kib(&[gateway.pid()]);

        let (mut plain, mut own): ([Vec<f64>; 3], [Vec<f64>; 3]) = Default::default();
        for _ in 0..rounds {
            plain.iter_mut().zip(by_hand(scratch, files)?).for_each(|(all, time)| all.push(time));
            own.iter_mut()
                .zip(by_gateway(&gateway, scratch, files, false).await?)
                .for_each(|(all, time)| all.push(time));
        }
        let peaks = by_gateway(&gateway, scratch, files, true).await?;
        let growth = (usage::peak_kib(&[gateway.pid()]) - before) / 1024.0;
        for (at, step) in STEPS.iter().enumerate() {
            let (plain, own) = (percentile(&mut plain[at], 50), percentile(&mut own[at], 50));
            println!(
                "| {step}, {files} files | {plain:.0} | {own:.0} | {:.1} | {:.0} | {growth:.0} |",
                own / plain,
                peaks[at]
            );
        }
    }
    Ok(())
}

/// Lines of text, 3 kB on average. A later `version` has one more.
fn write(root: &Path, number: usize, version: usize) -> Result<()> {
    let (mut rng, folder) = (
        StdRng::seed_from_u64(number as u64),
        root.join(format!("{}/{}", number / 1000, number / 25)),
    );
    let mut lines = Vec::from_iter(
        (0..rng.random_range(1..200))
            .map(|_| format!("let name = call({:x});\n", rng.random::<u64>())),
    );
    lines.splice(lines.len() / 2..lines.len() / 2, (0..version).map(|_| "changed\n".into()));
    std::fs::create_dir_all(&folder)?;
    Ok(std::fs::write(folder.join(format!("{number}.rs")), lines.concat())?)
}

/// One file in a hundred is changed, and as many are new.
fn edit(root: &Path, files: usize) -> Result<()> {
    (0..files)
        .step_by(100)
        .chain(files..files + files / 100)
        .try_for_each(|number| write(root, number, 1))
}

/// Returns the milliseconds that it took.
fn shell(folder: &Path, script: &str) -> Result<f64> {
    rustix::fs::sync();
    let start = Instant::now();
    ensure!(
        Command::new("sh").args(["-ec", script]).current_dir(folder).status()?.success(),
        "{script} failed"
    );
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn by_hand(scratch: &Path, files: usize) -> Result<[f64; 3]> {
    let folder = tempfile::tempdir_in(scratch)?.keep();
    let upload = shell(&folder, "tar -xf ../in.tar")?;
    shell(&folder, COMMIT)?;
    edit(&folder, files)?;
    let diff = shell(&folder, "git add -N .; git diff --binary HEAD >../plain.diff")?;
    shell(scratch, "rm -f out.tar")?;
    Ok([upload, diff, shell(&folder, "tar -cf ../out.tar --exclude .git .")?])
}

/// Watching memory takes time, so a round gives either that or the times.
async fn by_gateway(
    gateway: &Gateway,
    scratch: &Path,
    files: usize,
    watches: bool,
) -> Result<[f64; 3]> {
    let (http, known) = (gateway.endpoint("").http(Transport::Http1), gateway.folders());
    let made = http
        .post(format!("{}/v1/sessions", gateway.url))
        .bearer_auth(&gateway.token)
        .send()
        .await?
        .json::<Value>()
        .await?;
    let session = format!(
        "{}/v1/sessions/{}",
        gateway.url,
        made["id"].as_str().context("no session was made")?
    );
    let folder = gateway
        .folders()
        .into_iter()
        .find(|folder| !known.contains(folder))
        .context("it has no folder")?;
    let measure = async |request: reqwest::RequestBuilder, into: &str| {
        let mut out = std::fs::File::create(scratch.join(into))?;
        rustix::fs::sync();
        let (start, mut peak) = (Instant::now(), 0.0);
        let call = async {
            let mut response =
                request.bearer_auth(&gateway.token).send().await?.error_for_status()?;
            while let Some(piece) = response.chunk().await? {
                out.write_all(&piece)?;
            }
            anyhow::Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        let time = tokio::select! {
            time = call => time?,
            never = watch(gateway, &mut peak), if watches => never,
        };
        anyhow::Ok(if watches { peak / 1024.0 } else { time })
    };

    let archive = tokio_util::io::ReaderStream::with_capacity(
        tokio::fs::File::open(scratch.join("in.tar")).await?,
        1 << 20,
    );
    let upload = measure(
        http.put(format!("{session}/archive")).body(reqwest::Body::wrap_stream(archive)),
        "answer",
    )
    .await?;
    edit(&gateway.path("data/folders").join(folder).join("workspace"), files)?;
    let diff = measure(http.get(format!("{session}/diff")), "own.diff").await?;
    let download = measure(http.get(format!("{session}/archive")), "out.tar").await?;
    let count = files + files / 100;
    shell(
        scratch,
        &format!(
            "git apply --numstat plain.diff | sort >counts; git apply --numstat own.diff | sort | cmp - counts; [ $(tar -tf out.tar | grep -c rs$) = {count} ]"
        ),
    )?;
    Ok([upload, diff, download])
}

async fn watch(gateway: &Gateway, peak: &mut f64) -> f64 {
    loop {
        *peak = gateway
            .processes()
            .iter()
            .map(|(pid, _)| usage::peak_kib(&[*pid]))
            .fold(*peak, f64::max);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
