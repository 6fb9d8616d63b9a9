//! Finding a gateway, getting a token for it, and opening a WebSocket.

use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;
use tokio_tungstenite::tungstenite::Error as SocketError;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, client_async_tls_with_config};
use url::{Position, Url};

use crate::auth::{LOCAL_USER, Scope, Tokens};
use crate::data_dir::DataDir;
use crate::{directory, edge};

/// A gateway that sends not one byte for this long, pings notwithstanding, is gone.
pub(super) const SILENCE: Duration = Duration::from_secs(20);
pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
/// A token command may have to wait for a login in a browser.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
const LOCAL_TTL: Duration = Duration::from_secs(60 * 60);
/// Twice the most that a gateway's `limits.message` can be.
const MAX_MESSAGE: usize = 2 << 30;

pub(super) type Socket =
    WebSocketStream<MaybeTlsStream<std::pin::Pin<Box<TimeoutStream<TcpStream>>>>>;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Which of the gateway's agents [default: the one in the URL, or else the gateway's default]
    #[arg(long, value_name = "NAME")]
    pub(super) agent: Option<String>,
    #[command(flatten)]
    pub(super) login: Login,
    /// How long to keep trying, once a connection is lost
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    pub(super) reconnect_for: Duration,
}

#[derive(clap::Args)]
pub(super) struct Login {
    /// A shell command that prints a token; it is run again when the token expires [default: the
    /// token in ACPGATE_TOKEN, or none for your own gateway on this machine]
    #[arg(long, value_name = "COMMAND", global = true)]
    token_command: Option<String>,
}

#[derive(Clone)]
pub(super) struct Remote {
    /// Of ACP, over WebSocket.
    pub(super) url: Url,
    source: Source,
    /// The last token, until it is refused.
    token: Arc<Mutex<Option<String>>>,
}

#[derive(Clone)]
enum Source {
    Fixed(String),
    Command(String),
    /// The key of the user's own gateway.
    Local,
}

/// Why there is no socket, or no answer.
pub(super) enum Failure {
    /// The gateway, or whatever stands before it, has said no.
    Refused(anyhow::Error),
    /// The same, to a token that a new one may replace.
    Expired(anyhow::Error),
    /// No later try can go better.
    Final(anyhow::Error),
    Passing(anyhow::Error),
}

impl Failure {
    pub(super) fn into_error(self) -> anyhow::Error {
        let (Self::Refused(error)
        | Self::Expired(error)
        | Self::Final(error)
        | Self::Passing(error)) = self;
        error
    }
}

impl Remote {
    /// With no `url`, it is the gateway that this user has started last.
    pub(super) fn find(url: Option<Url>, agent: Option<&str>, login: &Login) -> Result<Self> {
        let url = url.or_else(|| Some(directory::running().into_iter().next()?.url));
        let mut url = url.context("none of your gateways runs on this machine; start one with `acpgate serve`, or set ACPGATE_URL")?;
        let scheme = match url.scheme() {
            "http" | "ws" => "ws",
            "https" | "wss" => "wss",
            _ => bail!("the gateway's URL must begin with https:// or http://"),
        };
        ensure!(
            url.set_scheme(scheme).is_ok() && url.password().is_none(),
            "the gateway's URL cannot hold a password"
        );

        let mut path: Vec<_> = url.path().split('/').filter(|part| !part.is_empty()).collect();
        path.pop_if(|last| *last == "acp");
        if let ([.., "agents", _], Some(_)) = (&path[..], agent) {
            path.truncate(path.len() - 2);
        }
        path.extend(agent.into_iter().flat_map(|agent| ["agents", agent]).chain(["acp"]));
        url.set_path(&path.join("/"));

        let fixed = std::env::var("ACPGATE_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let source = login.token_command.clone().map(Source::Command).or(fixed.map(Source::Fixed));
        ensure!(
            source.is_some() || directory::running().iter().any(|entry| entry.serves(&url)),
            "no gateway of yours runs at {}, so set ACPGATE_TOKEN or give --token-command",
            &url[Position::BeforeHost..Position::AfterPort]
        );
        Ok(Self { url, source: source.unwrap_or(Source::Local), token: Arc::default() })
    }

    pub(super) async fn dial(&self) -> Result<Socket, Failure> {
        let token = self.token().await.map_err(Failure::Refused)?;
        let dialled = timeout(DIAL_TIMEOUT, self.open(token))
            .await
            .unwrap_or_else(|_| Err(SocketError::Io(std::io::ErrorKind::TimedOut.into())));
        let place = &self.url[Position::BeforeHost..Position::AfterPath];
        let response = match dialled {
            Ok(socket) => return Ok(socket),
            Err(SocketError::Http(response)) => response,
            Err(SocketError::Io(error)) => {
                return Err(Failure::Passing(anyhow!("cannot reach {place}: {error}")));
            }
            Err(error) => return Err(Failure::Passing(anyhow!("cannot reach {place}: {error}"))),
        };
        Err(self.failure(place, response.status(), response.headers()))
    }

    /// What to make of an answer that is no success.
    pub(super) fn failure(&self, place: &str, status: StatusCode, headers: &HeaderMap) -> Failure {
        let detail = headers.get(edge::ERROR).and_then(|detail| detail.to_str().ok());
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        let error = anyhow!("{place} answered {status}{detail}");
        match (status, &self.source) {
            (StatusCode::UNAUTHORIZED, Source::Fixed(_)) => {
                Failure::Final(anyhow!("{error}. To renew tokens, use --token-command"))
            }
            (status, _) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Failure::Passing(error)
            }
            _ => {
                self.token.lock().take();
                if status == StatusCode::UNAUTHORIZED {
                    Failure::Expired(error)
                } else {
                    Failure::Refused(error)
                }
            }
        }
    }

    /// `localhost` may have another address too, at which someone else listens.
    pub(super) fn own_address(&self) -> Option<SocketAddr> {
        directory::address(&self.url).filter(|_| matches!(self.source, Source::Local))
    }

    async fn open(&self, token: HeaderValue) -> Result<Socket, SocketError> {
        let mut request = self.url.as_str().into_client_request()?;
        request.headers_mut().insert(header::AUTHORIZATION, token);
        let stream = match self.own_address() {
            Some(address) => TcpStream::connect(address).await?,
            None => {
                let (host, port) = (
                    &self.url[Position::BeforeHost..Position::AfterHost],
                    self.url.port_or_known_default(),
                );
                TcpStream::connect(format!("{host}:{}", port.unwrap_or_default())).await?
            }
        };
        stream.set_nodelay(true)?;
        let mut stream = TimeoutStream::new(stream);
        stream.set_read_timeout(Some(SILENCE));
        let config = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE))
            .max_frame_size(Some(MAX_MESSAGE));
        Ok(client_async_tls_with_config(request, Box::pin(stream), Some(config), None).await?.0)
    }

    pub(super) async fn token(&self) -> Result<HeaderValue> {
        let last = self.token.lock().clone();
        let token = match (&self.source, &last) {
            (Source::Fixed(token), _) | (Source::Command(_), Some(token)) => token.clone(),
            (Source::Command(command), None) => {
                let token = run(command).await?;
                self.token.lock().insert(token).clone()
            }
            // Each time, since anyone can take the port of a gateway that has stopped.
            (Source::Local, _) => {
                let entry = directory::running().into_iter().find(|entry| entry.serves(&self.url));
                let data_dir = DataDir::open(entry.context("the gateway has stopped")?.data_dir)?;
                Tokens::new(&data_dir.token_key()?)?.mint(
                    LOCAL_USER,
                    LOCAL_USER,
                    &[Scope::Sessions],
                    LOCAL_TTL,
                )?
            }
        };
        let token = token.trim_start_matches('\u{feff}').trim();
        format!("Bearer {token}").parse().context("the token must be one line of text")
    }
}

async fn run(command: &str) -> Result<String> {
    let mut shell = tokio::process::Command::new("sh");
    // Stdin and stdout are the editor's.
    shell.args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let output = timeout(COMMAND_TIMEOUT, shell.spawn()?.wait_with_output())
        .await
        .context("the token command took too long")??;
    ensure!(output.status.success(), "the token command failed with {}", output.status);
    String::from_utf8(output.stdout).context("the token command printed no text")
}
