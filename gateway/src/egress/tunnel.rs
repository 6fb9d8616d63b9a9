//! `CONNECT`: a tunnel from a sandbox to a host that is allowed.

use std::time::Duration;

use acpgate_runtime::{Error, Occupancy, Reason};
use futures_util::future::OptionFuture;
use pingora::protocols::http::ServerSession;
use pingora::protocols::l4::stream::Stream;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_util::io::InspectReader;
use url::Host;

use super::Rules;
use super::proxy::{PROGRESS_EVERY, report};

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn serve(stream: Stream, origin: &Occupancy, rules: &Rules) -> anyhow::Result<()> {
    let mut http = ServerSession::new_http1(Box::new(stream));
    anyhow::ensure!(timeout(HEAD_TIMEOUT, http.read_request()).await??, "it was closed");
    let far = match open(http.req_header().raw_path(), origin, rules).await {
        Ok(far) => far,
        Err(error) => {
            origin.log(format!("a connection was refused: {}", error.message));
            return Ok(report(&mut http, &error).await?);
        }
    };
    let ServerSession::H1(http) = http else { unreachable!("it was made as HTTP/1") };
    let mut near = http.into_inner();
    near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    near.flush().await?;

    // An open tunnel does not keep an agent from being evicted. One that carries something does.
    let mut due = Instant::now();
    let mut far = InspectReader::new(far, |_| {
        if Instant::now() >= due {
            due = Instant::now() + PROGRESS_EVERY;
            origin.note_activity();
        }
    });
    tokio::select! {
        copied = copy_bidirectional(&mut near, &mut far) => Ok(copied.map(drop)?),
        Some(barred) = OptionFuture::from(origin.account().ok().map(|account| account.until_barred())) => Err(barred.into()),
    }
}

async fn open(target: &[u8], origin: &Occupancy, rules: &Rules) -> Result<TcpStream, Error> {
    let target = String::from_utf8_lossy(target);
    let place = target
        .rsplit_once(':')
        .and_then(|(host, port)| Some((Host::parse(host).ok()?, port.parse().ok()?)));
    let (host, port) = place
        .filter(|_| target.len() < 300)
        .ok_or_else(|| Reason::InvalidRequest.because("that is no host and port"))?;
    origin.until_leased().await;
    let way = rules.admit(origin, &host, port).await?;
    way.open().await.map_err(|error| {
        Reason::Unreachable.because(format!("{host}:{port} cannot be reached: {error}"))
    })
}
