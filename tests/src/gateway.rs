//! A real `acpgate serve`, in a temporary folder.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use toml::{Table, Value};

use crate::Endpoint;

/// A configuration and its data folder.
#[derive(Clone)]
pub struct Installation {
    folder: Arc<TempDir>,
    pub program: PathBuf,
    pub env: Vec<(String, String)>,
    /// The uid and gid to run as.
    pub user: Option<(u32, u32)>,
}

impl Installation {
    /// Offers the scripted agent with none kept warm, unless `settings` say otherwise.
    pub fn new(settings: &str) -> Self {
        Self::layered(&[settings])
    }

    /// The same, with each of the settings laid over those before.
    pub fn layered(settings: &[&str]) -> Self {
        let folder =
            Arc::new(TempDir::with_prefix("acpgate-test-").expect("there is a temporary folder"));
        let this = Self { folder, program: crate::acpgate(), env: Vec::new(), user: None };
        this.configure_layered(settings);
        this
    }

    pub fn backend() -> String {
        std::env::var("ACPGATE_TEST_BACKEND").unwrap_or("docker".into())
    }

    pub fn configure(&self, settings: &str) {
        self.configure_layered(&[settings]);
    }

    pub fn configure_layered(&self, settings: &[&str]) {
        let base = format!(
            "listen = '127.0.0.1:0'\ndata_dir = 'data'\ndefault_agent = 'scripted'\nsandbox.backend = '{}'\n{}",
            Self::backend(),
            Self::scripted("scripted"),
        );
        let mut table = Table::new();
        for text in [&*base].iter().chain(settings) {
            lay_over(&mut table, text.parse().expect("the settings are TOML"));
        }
        fs::write(self.path("acpgate.toml"), table.to_string()).expect("the folder is writable");
    }

    /// The settings of a scripted agent with this name.
    pub fn scripted(name: &str) -> String {
        let mount = format!("{{ source = {:?}, target = '/agent' }}", crate::scripted_agent());
        format!(
            "agents.{name} = {{ image = 'scratch', command = ['/agent'], mounts = [{mount}], warm = 0 }}\n"
        )
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `acpgate SUBCOMMAND --config` with this configuration.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = self.client(subcommand);
        command.arg("--config").arg(self.path("acpgate.toml"));
        command
    }

    /// `acpgate SUBCOMMAND`, run by the user whose gateway this is.
    pub fn client(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(subcommand).env_remove("ACPGATE_URL").env_remove("ACPGATE_TOKEN");
        command.env("XDG_STATE_HOME", self.path("state")).envs(self.env.iter().cloned());
        if let Some((uid, gid)) = self.user {
            command.uid(uid).gid(gid).env("HOME", self.folder.path());
        }
        command
    }

    pub fn token(&self, tenant: &str, subject: &str, ttl: &str) -> String {
        self.token_for(tenant, subject, ttl, "sessions")
    }

    pub fn token_for(&self, tenant: &str, subject: &str, ttl: &str, scope: &str) -> String {
        let output = self
            .command("token")
            .args(["--tenant", tenant, "--subject", subject, "--ttl", ttl, "--scope", scope])
            .output();
        let output = output.expect("acpgate runs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    pub async fn start(&self) -> Gateway {
        self.try_start(self.command("serve")).await.expect("the gateway starts")
    }

    /// Runs `serve` until it prints its URL. The error holds its log.
    pub async fn try_start(&self, mut serve: Command) -> Result<Gateway> {
        let log = File::options().create(true).append(true).open(self.path("log"))?;
        let mut process = serve.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn()?;
        let mut stdout = BufReader::new(process.stdout.take().context("stdout is piped")?);
        let mut gateway = Gateway {
            installation: self.clone(),
            process,
            greeting: String::new(),
            url: String::new(),
            token: String::new(),
            stdout: None,
        };

        let reading = tokio::task::spawn_blocking(move || {
            let mut greeting = String::new();
            while !greeting
                .split_once("Try:\n\n")
                .is_some_and(|(_, commands)| commands.ends_with("\n\n"))
                && stdout.read_line(&mut greeting)? > 0
            {}
            anyhow::Ok((greeting, Some(stdout)))
        });
        (gateway.greeting, gateway.stdout) = reading.await??;
        let url = gateway.greeting.split([' ', ',']).find(|word| word.starts_with("http"));
        if url.is_none() {
            ensure!(gateway.process.wait()?.success(), "{}", self.log());
        }
        gateway.url = url.context("it printed no URL, and yet did not fail")?.into();
        gateway.token = self.token("acme", "ann", "1h");
        Ok(gateway)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The ids of the sandboxes that have not been removed.
    pub fn sandboxes(&self) -> Vec<String> {
        names_in(&self.path("data/links"))
    }

    pub fn folders(&self) -> Vec<String> {
        names_in(&self.path("data/folders"))
    }

    /// A file in the workspace of the only session.
    pub fn workspace(&self, name: &str) -> PathBuf {
        let folders =
            self.folders().into_iter().map(|folder| self.path("data/folders").join(folder));
        let owned: Vec<_> = folders.filter(|folder| !folder.join("unowned").exists()).collect();
        assert_eq!(owned.len(), 1, "there is one session");
        owned[0].join("workspace").join(name)
    }

    /// The processes in this installation's sandboxes, as the host knows them, with their names.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let ours =
            format!("{}/data/links/", self.folder.path().file_name().unwrap_or_default().display());
        let inside = names_in(Path::new("/proc")).into_iter().filter_map(|pid| {
            fs::read_to_string(format!("/proc/{pid}/mountinfo"))
                .ok()
                .filter(|mounts| mounts.contains(&ours))?;
            Some((
                pid.parse().ok()?,
                fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim().into(),
            ))
        });
        inside.collect()
    }
}

pub struct Gateway {
    pub installation: Installation,
    process: Child,
    stdout: Option<BufReader<std::process::ChildStdout>>,
    /// What it printed at start.
    pub greeting: String,
    pub url: String,
    /// For ann, of acme.
    pub token: String,
}

impl Gateway {
    /// See [`Installation::new`].
    pub async fn start(settings: &str) -> Self {
        Installation::new(settings).start().await
    }

    /// The endpoint of an agent, for ann. It trusts `cert.pem`, if the installation has one.
    pub fn endpoint(&self, agent: &str) -> Endpoint {
        let certificate = fs::read(self.path("cert.pem")).ok();
        Endpoint {
            url: format!("{}/agents/{agent}/acp", self.url),
            token: self.token.clone(),
            certificate,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).expect("the gateway is our child");
    }

    /// Unset while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().expect("the gateway is our child")
    }

    /// Sends SIGHUP, and returns the line of the log that says what came of it.
    pub async fn reload(&self) -> String {
        let outcomes = || {
            Vec::from_iter(
                self.log()
                    .lines()
                    .filter(|line| line.contains(" configuration "))
                    .map(String::from),
            )
        };
        let before = outcomes().len();
        self.signal(Signal::HUP);
        crate::eventually("it has reloaded", async || outcomes().len() > before).await;
        outcomes().remove(before)
    }

    /// Ends the gateway, and starts another on the same folder.
    pub async fn restart(&mut self, signal: Signal) {
        self.end(signal);
        *self = self.installation.start().await;
    }

    /// Signals the gateway, if it still runs, and waits for it to end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        if self.exit_status().is_none() {
            self.signal(signal);
            self.signal(Signal::CONT);
        }
        self.process.wait().expect("the gateway is our child")
    }
}

impl std::ops::Deref for Gateway {
    type Target = Installation;

    fn deref(&self) -> &Installation {
        &self.installation
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.end(Signal::INT);
        if std::thread::panicking() {
            eprintln!("The gateway's log:\n{}", self.log());
        }
    }
}

fn lay_over(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => lay_over(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().display().to_string()).collect()
}
