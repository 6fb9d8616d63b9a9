//! Starting each contender in front of the scripted agent.

use std::fmt;
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};

use acpgate_tests::{Endpoint, Gateway, Transport, Wire, eventually, scripted_agent};
use agent_client_protocol::AcpAgent;
use agent_client_protocol_http::AcpHttpServer;
use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use crate::flood::QUOTAS;
use crate::usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Contender {
    Websocketd,
    Nginx,
    OfficialWs,
    OfficialHttp,
    AcpgateWs,
    AcpgateHttp,
    AcpgateConnect,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Websocketd => "websocketd",
            Self::Nginx => "nginx + websocketd",
            Self::OfficialWs => "Official, WebSocket",
            Self::OfficialHttp => "Official, HTTP",
            Self::AcpgateWs => "acpgate, WebSocket",
            Self::AcpgateHttp => "acpgate, HTTP",
            Self::AcpgateConnect => "acpgate connect",
        })
    }
}

#[derive(Default)]
pub(crate) struct Setup {
    /// How long the agent takes to start.
    pub(crate) start_ms: u64,
    /// How many agents the gateway keeps warm.
    pub(crate) warm: usize,
    /// websocketd runs the agent with `docker run`.
    pub(crate) in_docker: bool,
    /// The port of a model, which the agent reaches through nginx or the gateway if there is one.
    pub(crate) model: Option<u16>,
}

pub(crate) struct Server {
    endpoint: Endpoint,
    /// Unset for `acpgate connect`.
    transport: Option<Transport>,
    pub(crate) gateway: Option<Gateway>,
    /// The server's own processes, without agents and shims.
    pub(crate) pids: Vec<u32>,
    peers: Vec<Child>,
    folder: TempDir,
}

impl Server {
    pub(crate) async fn open(&self) -> Result<Wire> {
        match (self.transport, &self.gateway) {
            (None, Some(gateway)) => Wire::launch(gateway.client("connect")),
            (transport, _) => {
                Wire::open(&self.endpoint, transport.context("it has a transport")?).await
            }
        }
    }

    pub(crate) async fn start(contender: Contender, setup: Setup) -> Result<Self> {
        let (port, inner_port, model_port) =
            (free_port().await?, free_port().await?, free_port().await?);
        let mut server = Self {
            endpoint: Endpoint {
                url: format!("http://127.0.0.1:{port}/acp"),
                token: String::new(),
                certificate: None,
            },
            transport: match contender {
                Contender::OfficialHttp | Contender::AcpgateHttp => Some(Transport::Http1),
                Contender::AcpgateConnect => None,
                _ => Some(Transport::WebSocket),
            },
            gateway: None,
            pids: Vec::new(),
            peers: Vec::new(),
            folder: TempDir::new()?,
        };
        let model = setup.model.unwrap_or(model_port);
        match contender {
            Contender::Websocketd => server.spawn(websocketd(port, model, &setup), port).await?,
            Contender::Nginx => {
                server.spawn(websocketd(inner_port, model_port, &setup), inner_port).await?;
                let config = server.folder.path().join("nginx.conf");
                std::fs::write(&config, nginx_config(port, inner_port, model_port, model))?;
                let mut nginx = Command::new("nginx");
                nginx.args(["-e", "stderr", "-p"]).arg(server.folder.path()).arg("-c").arg(config);
                server.spawn(nginx, port).await?;
                let (master, cores) = (server.pids[1], std::thread::available_parallelism()?.get());
                eventually("nginx has its workers", async || {
                    usage::children(master).len() >= cores
                })
                .await;
                server.pids.extend(usage::children(master));
            }
            Contender::OfficialWs | Contender::OfficialHttp => {
                let mut official = Command::new(std::env::current_exe()?);
                official
                    .args(["--official", &port.to_string()])
                    .env("START_MS", setup.start_ms.to_string());
                server.spawn(official, port).await?;
            }
            Contender::AcpgateWs | Contender::AcpgateHttp | Contender::AcpgateConnect => {
                let Setup { start_ms, warm, .. } = setup;
                let gateway = Gateway::start(&format!(
                    "sandbox = {{ backend = 'docker', max_agents = 128 }}
                     [agents.scripted]
                     warm = {warm}
                     env = {{ START_MS = '{start_ms}', MODEL_URL = '{{model_url}}' }}
                     api = 'anthropic'
                     api_key.env = 'PATH'
                     base_url = 'http://127.0.0.1:{model}'
                     {QUOTAS}"
                ))
                .await;
                (server.endpoint, server.pids) =
                    (gateway.endpoint("scripted"), vec![gateway.pid()]);
                server.gateway = Some(gateway);
            }
        }
        Ok(server)
    }

    async fn spawn(&mut self, mut command: Command, port: u16) -> Result<()> {
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
        self.pids.push(child.id());
        self.peers.push(child);
        eventually("the peer listens", async || {
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok()
        })
        .await;
        Ok(())
    }

    /// The gateway's shims. A peer has none.
    pub(crate) fn shims(&self) -> Vec<u32> {
        let processes = self.gateway.iter().flat_map(|gateway| gateway.processes());
        processes.filter(|(_, name)| name == "shim").map(|(pid, _)| pid).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for peer in &mut self.peers {
            kill_process(Pid::from_child(peer), Signal::TERM).ok();
            peer.wait().ok();
        }
    }
}

fn websocketd(port: u16, model: u16, setup: &Setup) -> Command {
    let mut command = Command::new("websocketd");
    command.args(["--address=127.0.0.1", &format!("--port={port}"), "--loglevel=fatal"]);
    command.arg("--passenv=PATH,HOME,DOCKER_HOST,START_MS,MODEL_URL");
    command
        .env("START_MS", setup.start_ms.to_string())
        .env("MODEL_URL", format!("http://127.0.0.1:{model}/model"));
    if setup.in_docker {
        let volume = format!("--volume={}:/agent:ro", scripted_agent().display());
        command.args([
            "docker",
            "run",
            "--rm",
            "--interactive",
            "--network=none",
            &volume,
            "localhost/acpgate-empty:1",
            "/agent",
        ]);
    } else {
        command.arg(scripted_agent());
    }
    command
}

fn nginx_config(port: u16, websocketd: u16, model_port: u16, model: u16) -> String {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temp;"))
        .concat();
    format!(
        "daemon off; pid nginx.pid; worker_processes auto; events {{}}
         http {{
           access_log off; {temp_paths} proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 1h;
           keepalive_requests 100000; client_body_buffer_size 1m;
           upstream model {{ server 127.0.0.1:{model}; keepalive 4; keepalive_requests 100000; }}
           server {{ listen 127.0.0.1:{model_port}; location / {{ proxy_pass http://model; proxy_set_header Connection ''; }} }}
           server {{
             listen 127.0.0.1:{port};
             location / {{
               proxy_pass http://127.0.0.1:{websocketd};
               proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
             }}
           }}
         }}"
    )
}

/// The official Rust server, with an agent process for each connection.
pub(crate) async fn be_official(port: u16) -> Result<()> {
    let agent = scripted_agent().display().to_string();
    let routes =
        AcpHttpServer::new(move || AcpAgent::from_args([&agent]).expect("there is a program"))
            .into_router();
    serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?, routes).await
}

pub(crate) async fn serve(listener: TcpListener, routes: axum::Router) -> Result<()> {
    Ok(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), routes).await?)
}

async fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?.local_addr()?.port())
}
