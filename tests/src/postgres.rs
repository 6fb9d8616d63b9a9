//! A PostgreSQL server of one test's own.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::{eventually, repository};

pub struct Postgres {
    folder: TempDir,
    process: Option<Child>,
    /// It keeps the port from others.
    socket: TcpSocket,
}

impl Postgres {
    /// It has yet to be started.
    pub fn new(address: &str) -> Self {
        let socket = TcpSocket::new_v4().expect("there is a socket");
        let address = format!("{address}:0").parse().expect("it is an address");
        socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).expect("a port is free");
        Self {
            folder: TempDir::with_prefix("acpgate-postgres-").expect("there is a temporary folder"),
            process: None,
            socket,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// That of the server's first process.
    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("it runs").id()
    }

    pub fn url(&self) -> String {
        format!(
            "postgres://postgres@{}/postgres?sslmode=disable",
            self.socket.local_addr().expect("it is bound")
        )
    }

    pub async fn start(&mut self, options: &[&str]) {
        let (address, log) = (self.socket.local_addr().expect("it is bound"), self.path("log"));
        let mut server = Command::new(repository().join("scripts/service"));
        server
            .arg("postgres")
            .arg(self.folder.path())
            .args([address.ip().to_string(), address.port().to_string()])
            .args(options);
        server
            .stdin(Stdio::null())
            .stderr(std::fs::File::create(&log).expect("the folder is writable"));
        self.process = Some(server.spawn().expect("scripts/service runs"));
        eventually("PostgreSQL is ready", async || {
            std::fs::read_to_string(&log).is_ok_and(|log| log.contains("ready to accept"))
        })
        .await;
    }

    /// As in a crash: it recovers at its next start.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            kill_process(Pid::from_child(&process), Signal::QUIT).ok();
            process.wait().ok();
        }
    }

    /// What psql prints for `query`.
    pub fn ask(&self, query: &str) -> String {
        let output =
            Command::new("psql").args([&self.url(), "-XAtc", query]).output().expect("psql runs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().into()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
