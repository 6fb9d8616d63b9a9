//! A cluster: gateways behind HAProxy, with PostgreSQL and S3.

use std::process::{Command, Stdio};

use acpgate_tests::Postgres;
use futures_util::future::join_all;
use tokio::net::TcpSocket;

use super::*;

pub(crate) struct Services {
    pub(crate) postgres: Postgres,
    /// It stands before the S3 server that `scripts/test` has started, and can make that fail.
    s3: Proxy,
    prefix: String,
    /// Where all of them listen.
    pub(crate) address: String,
}

impl Services {
    pub(crate) async fn start() -> Self {
        let address = s3_server().split(':').next().unwrap().to_owned();
        let mut postgres = Postgres::new(&address);
        postgres.start(&[]).await;
        Self {
            postgres,
            s3: Proxy::apart(address.clone(), s3_server()).await,
            prefix: format!("{:x}", rand::random::<u64>()),
            address,
        }
    }

    pub(crate) fn snapshots_url(&self) -> String {
        format!("s3://test/{}", self.prefix)
    }

    pub(crate) fn env(&self) -> Vec<(String, String)> {
        let variables = [
            ("DATABASE_URL", &*self.postgres.url()),
            ("CLUSTER_SECRET", "the secret of this test's own cluster\r\n"),
            ("AWS_ENDPOINT", &self.s3.url),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "testsecret"),
            ("NO_PROXY", &self.address),
        ];
        variables.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// A node that has yet to be started.
    pub(crate) fn node(&self, settings: &[&str]) -> Installation {
        let cluster = format!(
            "[cluster]\ndatabase_url.env = 'DATABASE_URL'\nsecret.env = 'CLUSTER_SECRET'\nsnapshots = '{}'\nlisten = '127.0.0.1:0'\ndrain_delay = '1s'",
            self.snapshots_url()
        );
        let mut installation = Installation::layered(&[&[&*cluster], settings].concat());
        installation.env = self.env();
        installation
    }

    pub(crate) async fn set_s3(&self, is_up: bool) {
        self.s3.point_at_all(is_up.then(s3_server));
        self.s3.cut().await;
    }

    pub(crate) fn snapshots_of(&self, session: &str) -> usize {
        let url = format!("{}/test?list-type=2&prefix={}%2F{session}%2F", s3_server(), self.prefix);
        let login = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            "test:testsecret",
            "-H",
            "x-amz-content-sha256:UNSIGNED-PAYLOAD",
        ];
        run(Command::new("curl").args(["-fsS", "--noproxy", "*"]).args(login).arg(url))
            .matches("<Key>")
            .count()
    }

    /// A column of a session's lease.
    pub(crate) fn lease(&self, session: &str, column: &str) -> String {
        self.postgres.ask(&format!(r"SELECT {column} FROM leases WHERE session = '\x{session}'"))
    }

    /// Runs a turn that changes files, and waits until the session's snapshot has them.
    pub(crate) async fn save_turn(&self, session: &RestSession, script: &str) -> Value {
        let began = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
        let turn = session.turn(script).await;
        eventually("it is saved", async || {
            self.lease(&session.id, &format!("saved_at > {began}")) == "t"
        })
        .await;
        turn
    }
}

fn s3_server() -> String {
    std::env::var("ACPGATE_TEST_S3").expect("scripts/test starts S3")
}

/// They are dropped in this order.
pub(crate) struct Nodes {
    pub(crate) nodes: Vec<Gateway>,
    /// Ann, at the balancer.
    pub(crate) ann: User,
    pub(crate) url: String,
    _balancer: tokio::process::Child,
    pub(crate) services: Services,
    _ports: Vec<TcpSocket>,
}

impl Nodes {
    /// Three, which start at once on an empty database. Each keeps its ports over a restart.
    pub(crate) async fn start(settings: &[&str]) -> Self {
        let (services, (_ports, ports)): (_, (Vec<_>, Vec<_>)) =
            (Services::start().await, (0..7).map(|_| closed_port()).unzip());
        let installations = [0, 1, 2].map(|at| {
            let own = format!(
                "listen = '127.0.0.1:{}'\ncluster.listen = '127.0.0.1:{}'",
                ports[at],
                ports[at + 3]
            );
            services.node(&[&[&*own], settings].concat())
        });
        let nodes = join_all(installations.iter().map(Installation::start)).await;

        let page =
            std::fs::read_to_string(acpgate_tests::repository().join("conf/haproxy.cfg")).unwrap();
        let kept = page
            .lines()
            .filter(|line| !["server ", "bind "].iter().any(|word| line.trim().starts_with(word)));
        let servers =
            (0..3).map(|at| format!("server n{at} 127.0.0.1:{} inter 200ms\n", ports[at]));
        let own = String::from_iter(kept.map(|line| format!("{line}\n")).chain(servers))
            + &format!("bind 127.0.0.1:{}\n", ports[6]);
        std::fs::write(nodes[0].path("haproxy.cfg"), own).unwrap();
        let _balancer = tokio::process::Command::new("haproxy")
            .arg("-f")
            .arg(nodes[0].path("haproxy.cfg"))
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        eventually("HAProxy listens", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", ports[6])).await.is_ok()
        })
        .await;

        let url = format!("http://127.0.0.1:{}", ports[6]);
        Self {
            ann: User::with_token(&nodes[0], nodes[0].token.clone()).at(&url),
            nodes,
            url,
            _balancer,
            services,
            _ports,
        }
    }

    /// Ann, at that node.
    pub(crate) fn at(&self, node: usize) -> User {
        self.ann.at(&self.nodes[node].url)
    }

    pub(crate) async fn session_at(&self, node: usize) -> RestSession {
        RestSession::create_as(self.at(node), json!({})).await
    }
}
