//! One node's connections to PostgreSQL. What fails for a passing reason is tried again, so each
//! statement must be safe to run twice.

use std::future::{pending, poll_fn};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use futures_util::future::join_all;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::{AsyncMessage, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Statement;
use crate::id::NodeId;
use crate::{Context, Error, Reason, Result};

/// The store's version is the number of these that it has run.
const MIGRATIONS: &[&str] = &[include_str!("001.sql")];
const CONNECTIONS: usize = 8;
/// How long a request waits for a database that is away. A session's own writes wait for ever.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(200);
const NETWORK_TIMEOUT: Duration = Duration::from_secs(5);
const IS_COMMITTED: &str = "AG001";
const IS_REMOVED: &str = "AG002";

#[derive(Clone)]
pub(crate) struct Database {
    pub(crate) node: NodeId,
    /// Cancelled when this node finds that the others have removed it.
    pub(crate) deposed: CancellationToken,
    pool: Pool,
    config: Config,
    tls: MakeRustlsConnect,
}

type Rows = Vec<Row>;

impl Database {
    /// Connects, and brings the tables up to date.
    pub(crate) async fn open(
        url: &SecretString,
        roots: &[CertificateDer<'static>],
    ) -> Result<Self> {
        let node = NodeId::random();
        let (mut config, mut trusted) = (read_url(url)?, rustls::RootCertStore::empty());
        config
            .application_name(Self::name_of(node))
            .target_session_attrs(TargetSessionAttrs::ReadWrite);
        config
            .connect_timeout(NETWORK_TIMEOUT)
            .tcp_user_timeout(NETWORK_TIMEOUT)
            .keepalives_idle(NETWORK_TIMEOUT);
        trusted.add_parsable_certificates(roots.iter().cloned());
        let tls = rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let tls = tls
            .with_safe_default_protocol_versions()
            .expect("the provider has them")
            .with_root_certificates(trusted);
        let tls = MakeRustlsConnect::new(tls.with_no_client_auth());
        let database = Self {
            node,
            deposed: CancellationToken::new(),
            pool: pool(&config, &tls, CONNECTIONS),
            config,
            tls,
        };
        database.migrate().await.map(|()| database)
    }

    /// With a connection of its own, for what must not wait behind other work.
    pub(crate) fn apart(&self) -> Self {
        Self { pool: pool(&self.config, &self.tls, 1), ..self.clone() }
    }

    /// Its connections have it as their `application_name`.
    pub(crate) fn name_of(node: NodeId) -> String {
        format!("acpgate {node}")
    }

    async fn migrate(&self) -> Result<()> {
        let mut client = self
            .pool
            .get()
            .await
            .map_err(|error| failure("PostgreSQL cannot be reached", error))?;
        let migrating = async {
            let all = client.transaction().await?;
            all.batch_execute("SELECT pg_advisory_xact_lock(hashtext('acpgate migrations')); CREATE TABLE IF NOT EXISTS migrations (number bigint PRIMARY KEY)").await?;
            let version: i64 = all.query_one("SELECT count(*) FROM migrations", &[]).await?.get(0);
            for (migration, number) in MIGRATIONS.iter().zip(1i64..).skip(version as usize) {
                all.batch_execute(&format!(
                    "{migration}; INSERT INTO migrations VALUES ({number})"
                ))
                .await?;
            }
            all.commit().await.map(|()| version)
        };
        match migrating.await.map_err(|error| failure("the tables cannot be made", error.into()))? {
            version if version as usize <= MIGRATIONS.len() => Ok(()),
            version => Err(Reason::StoreFailed
                .because(format!("the store has version {version}, so it needs a newer acpgate"))),
        }
    }

    pub(crate) async fn rows(&self, statement: Statement) -> Result<Rows> {
        self.all([statement].into(), Some(PATIENCE)).await.map(last)
    }

    /// The same, however long the database is away.
    pub(crate) async fn insist(&self, statement: Statement) -> Result<Rows> {
        self.all([statement].into(), None).await.map(last)
    }

    pub(crate) async fn try_once(&self, statement: Statement) -> Result<Rows> {
        self.all([statement].into(), Some(Duration::ZERO)).await.map(last)
    }

    pub(crate) async fn transaction(
        &self,
        statements: impl IntoIterator<Item = Statement>,
    ) -> Result<Vec<Rows>> {
        self.all(statements.into_iter().collect(), Some(PATIENCE)).await
    }

    /// Runs them as one transaction. For a node that has been removed, a fenced one never returns.
    pub(super) async fn all(
        &self,
        statements: Arc<[Statement]>,
        patience: Option<Duration>,
    ) -> Result<Vec<Rows>> {
        let began = Instant::now();
        loop {
            // In a task of its own, since a caller that is not polled must not keep a connection.
            let attempt = tokio::spawn(Self::attempt(self.pool.clone(), statements.clone()));
            let error =
                match AbortOnDropHandle::new(attempt).await.unwrap_or(Err(PoolError::Closed)) {
                    Ok(rows) => return Ok(rows),
                    Err(error) => error,
                };
            let code = if let PoolError::Backend(error) = &error { error.code() } else { None };
            match code {
                Some(code) if code.code() == IS_COMMITTED => return Ok(Vec::new()),
                // The only foreign keys are to nodes.
                Some(code)
                    if code.code() == IS_REMOVED || *code == SqlState::FOREIGN_KEY_VIOLATION =>
                {
                    return self.depose().await;
                }
                _ if code.is_none_or(is_passing)
                    && patience.is_none_or(|patience| began.elapsed() < patience) =>
                {
                    sleep(PAUSE).await
                }
                _ => {
                    return Err(
                        failure("the gateway's store failed", error).retry_after(NETWORK_TIMEOUT)
                    );
                }
            }
        }
    }

    /// Whatever was about to follow from a write must not.
    pub(crate) async fn depose<T>(&self) -> T {
        self.deposed.cancel();
        pending().await
    }

    /// All is sent at once, so a commit costs one round trip.
    async fn attempt(pool: Pool, statements: Arc<[Statement]>) -> Result<Vec<Rows>, PoolError> {
        let (client, mut prepared) = (pool.get().await?, Vec::new());
        let around = |text| (statements.len() > 1).then(|| Statement(text, Vec::new()));
        let (begin, commit) = (around("BEGIN"), around("COMMIT"));
        for Statement(text, arguments) in begin.iter().chain(&*statements).chain(&commit) {
            prepared.push((
                client.prepare_cached(text).await?,
                Vec::from_iter(arguments.iter().map(|argument| &**argument as _)),
            ));
        }
        let mut lent = Lent(Some(client));
        let answers = join_all(prepared.iter().filter_map(|(statement, arguments)| {
            Some(lent.0.as_ref()?.query(statement, arguments))
        }))
        .await;
        drop(lent.0.take());
        let mut answers = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(answers.drain(usize::from(begin.is_some())..).take(statements.len()).collect())
    }

    /// Has every node look at the database now, and not at its next beat.
    pub(crate) async fn nudge(&self) {
        self.try_once(Statement("NOTIFY acpgate", Vec::new())).await.ok();
    }

    pub(crate) async fn listen_forever(&self, nudged: Arc<Notify>) {
        loop {
            if let Ok((client, mut connection)) = self.config.connect(self.tls.clone()).await {
                let messages = async {
                    while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                        if matches!(message, AsyncMessage::Notification(_)) {
                            nudged.notify_one();
                        }
                    }
                };
                let (_, ()) = tokio::join!(client.batch_execute("LISTEN acpgate"), messages);
            }
            sleep(NETWORK_TIMEOUT).await;
        }
    }
}

/// A connection whose user gives up may be inside a transaction, so it is closed and not reused.
struct Lent(Option<Object>);

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

fn pool(config: &Config, tls: &MakeRustlsConnect, size: usize) -> Pool {
    Pool::builder(Manager::new(config.clone(), tls.clone()))
        .max_size(size)
        .build()
        .expect("it has no timeouts")
}

/// Beyond this machine TLS is needed unless the URL turns it off, and a certificate is always checked.
fn read_url(url: &SecretString) -> Result<Config> {
    let url = url
        .expose_secret()
        .replace("sslmode=verify-full", "sslmode=require")
        .replace("sslmode=verify-ca", "sslmode=require");
    let mut config: Config = url
        .parse()
        .or_fail(Reason::StoreFailed, "cluster.database_url is not a URL of PostgreSQL")?;
    let is_here = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        }
        Host::Unix(_) => true,
    };
    if config.get_ssl_mode() == SslMode::Prefer {
        config.ssl_mode(if config.get_hosts().iter().all(is_here) {
            SslMode::Disable
        } else {
            SslMode::Require
        });
    }
    Ok(config)
}

/// A lost connection, a deadlock, a lack of resources, a shutdown, or a standby in the primary's place.
fn is_passing(code: &SqlState) -> bool {
    ["08", "40", "53", "57", "25006"].iter().any(|class| code.code().starts_with(class))
}

fn last(mut all: Vec<Rows>) -> Rows {
    all.pop().unwrap_or_default()
}

fn failure(message: &str, error: PoolError) -> Error {
    // The server's own detail may quote a row.
    let detail = match &error {
        PoolError::Backend(error) => {
            match (error.as_db_error(), std::error::Error::source(error)) {
                (Some(refusal), _) => refusal.message().into(),
                (None, Some(cause)) => format!("{error}: {cause}"),
                (None, None) => error.to_string(),
            }
        }
        other => other.to_string(),
    };
    Reason::StoreFailed.because(message).with_detail(detail)
}
