//! The Kubernetes backend, on the cluster that `KUBECONFIG` names. Its pods must be able to reach the
//! address of the tests' services, and must have the tests' images.

mod chart;

use std::process::Command;
use std::time::Duration;

use acpgate_tests::Wire;
use futures_util::future::join_all;

use crate::support::*;

const IMAGE: &str = "localhost/acpgate-test-gateway:1";

/// It enforces the restricted profile, and has the ConfigMap `owner`. Dropping it removes it.
struct Namespace(String);

impl Namespace {
    fn new() -> Self {
        let namespace = Self(format!("test-{:x}", rand::random::<u32>()));
        namespace.kubectl(&format!("create namespace {}", namespace.0));
        namespace.kubectl(&format!(
            "label namespace {} pod-security.kubernetes.io/enforce=restricted",
            namespace.0
        ));
        namespace.kubectl("create configmap owner");
        namespace.kubectl("wait --for=create serviceaccount/default");
        namespace
    }

    fn kubectl(&self, line: &str) -> String {
        run(Command::new("kubectl").args(["--namespace", &self.0]).args(line.split(' ')))
            .trim()
            .into()
    }

    fn settings(&self) -> String {
        format!(
            "[sandbox]\nbackend = 'kubernetes'\nkubernetes = {{ namespace = '{}', image = '{IMAGE}', owner = 'owner', require_isolation = false }}",
            self.0
        )
    }
}

fn pod_of(services: &Services, session: &str) -> String {
    format!("acpgate-{}", services.lease(session, "encode(sandbox, 'hex')"))
}

impl Drop for Namespace {
    fn drop(&mut self) {
        Command::new("kubectl")
            .args(["delete", "namespace", &self.0, "--wait=false"])
            .output()
            .ok();
    }
}

/// `acpgate connect`, which comes back by itself, with a new session.
async fn editor(url: &str, token: &str) -> (Client, String) {
    let mut command = Command::new(acpgate_tests::acpgate());
    command.args(["connect", "--agent", "scripted", url]).env("ACPGATE_TOKEN", token);
    let mut editor = Client::on(Wire::launch(command).unwrap()).initialized(json!({})).await;
    let session = editor.new_session().await.unwrap();
    (editor, session)
}

/// Streams turn after turn until `trouble` is over, and checks each, and then the history.
async fn stream_through(editors: Vec<(Client, String)>, trouble: impl Future<Output = ()>) {
    const CHUNKS: usize = 100;
    let is_over = std::cell::Cell::new(false);
    let work = async |(mut editor, session): (Client, String)| {
        let mut turns = 0;
        while !is_over.get() || turns == 0 {
            assert_eq!(
                editor
                    .prompt(&session, &format!("write runs x\nstream {CHUNKS} 100000"))
                    .await
                    .unwrap(),
                "end_turn"
            );
            editor.until_said("written").await;
            assert_eq!(editor.numbers(), Vec::from_iter(0..CHUNKS));
            turns += 1;
        }
        assert_eq!(editor.run(&session, "read runs").await, "x".repeat(turns));
        editor.load(&session).await.unwrap();
        assert_eq!(editor.said().len(), turns * (CHUNKS + 1) + 1);
    };
    let trouble = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        trouble.await;
        is_over.set(true);
    };
    tokio::join!(join_all(editors.into_iter().map(work)), trouble);
}

#[tokio::test]
async fn no_agent_starts_on_a_cluster_that_does_not_cut_its_pod_off() {
    let (namespace, services) = (Namespace::new(), Services::start().await);
    let node = services.node(&[&namespace.settings().replace(", require_isolation = false", "")]);
    assert_has(
        node.try_start(node.command("serve")).await.err().unwrap(),
        "does not enforce its NetworkPolicy",
    );
    eventually("no pod is left", async || namespace.kubectl("get pods -o name").is_empty()).await;
}

#[tokio::test]
async fn when_an_owner_is_killed_its_turns_go_on_elsewhere_whether_or_not_a_client_asks() {
    let namespace = Namespace::new();
    let mut cluster = Nodes::start(&[&namespace.settings()]).await;
    let alone = cluster.session_at(0).await;
    let turn = alone.must("POST /prompts", json!({ "text": "stream 100 100000\nsay done" })).await;
    let editors = join_all((0..4).map(|_| editor(&cluster.url, &cluster.ann.endpoint.token))).await;
    let unattended =
        alone.must("POST /prompts", json!({ "text": "await go\nsay unattended" })).await;
    let first = cluster.services.lease(&alone.id, "node");
    let trouble = async {
        cluster.nodes[0].end(Signal::KILL);
        eventually("another has taken it", async || {
            ![&*first, ""].contains(&&*cluster.services.lease(&alone.id, "node"))
        })
        .await;
    };
    stream_through(editors, trouble).await;

    let alone = alone.at(&cluster.url);
    alone.bytes("PUT /files/go", "").await;
    assert_eq!(alone.until_rest(&turn).await["text"].as_str().unwrap().len(), 100 * 200 + 4);
    assert_eq!(alone.until_rest(&unattended).await["text"], "unattended");
}

#[tokio::test]
async fn an_owner_that_was_frozen_past_its_lease_writes_nothing_and_removes_nothing() {
    let namespace = Namespace::new();
    let mut cluster = Nodes::start(&[
        &namespace.settings(),
        "cluster.lease = '6s'\nlifecycle.heartbeat_timeout = '5s'",
    ])
    .await;
    let session = cluster.session_at(0).await;
    let pod = pod_of(&cluster.services, &session.id);
    let turn = session.must("POST /prompts", json!({ "text": "stream 200 20000\nask" })).await;
    cluster.nodes[0].signal(Signal::STOP);
    let session = session.at(&cluster.nodes[1].url);
    assert_eq!(session.until_rest(&turn).await["state"], "waiting");

    // To the old owner the agent has been silent for too long, so it would end the turn and remove the pod.
    let stored = || {
        cluster.services.postgres.ask("SELECT (SELECT count(*) FROM journal), (SELECT count(*) FROM ledger), (SELECT array_agg(leases) FROM leases)")
    };
    let before = stored();
    cluster.nodes[0].signal(Signal::CONT);
    eventually("it has given up", async || {
        cluster.nodes[0].log().contains("the cluster has removed this node")
    })
    .await;
    assert_eq!((stored(), namespace.kubectl("get pods -o name")), (before, format!("pod/{pod}")));
    assert!(!cluster.nodes[0].end(Signal::INT).success());

    let question = session.get("/permissions").await["items"][0]["id"].take();
    session
        .must(
            &format!("POST /permissions/{}", question.as_str().unwrap()),
            json!({ "allow": true }),
        )
        .await;
    let ended = session.until_rest(&turn).await;
    assert_eq!(
        (&ended["stopReason"], ended["text"].as_str().unwrap().find('{')),
        (&json!("end_turn"), Some(200 * 200))
    );
}

#[tokio::test]
async fn each_failure_of_a_pod_has_its_own_error_and_a_session_goes_on_from_its_snapshot() {
    let (namespace, services) = (Namespace::new(), Services::start().await);
    let others = Installation::scripted("pulled").replace("scratch", "localhost/missing:1")
        + &Installation::scripted("huge").replace("warm", "memory = '4TiB', warm");
    let template = "sandbox.kubernetes = { schedule_timeout = '30s', pod_template.spec.tolerations = [{ key = 'agents', operator = 'Exists' }] }";
    let gateway = services
        .node(&[
            &namespace.settings(),
            &others,
            template,
            "agents.scripted.memory = '64MiB'\nlifecycle.start_timeout = '10s'",
        ])
        .start()
        .await;
    let ann = User::with_token(&gateway, gateway.token.clone());
    let refused = async |agent, cause| {
        assert_has(ann.send("POST /v1/sessions", json!({ "agent": agent })).await.1, cause)
    };

    let lost = async {
        let session = RestSession::create(&gateway, json!({})).await;
        services.save_turn(&session, "remember blue\nwrite a saved").await;
        let pod = pod_of(&services, &session.id);
        let manifest = namespace.kubectl(&format!("get pod {pod} -o json"));
        for part in [
            r#"safe-to-evict": "false""#,
            r#""key": "agents""#,
            r#""kind": "ConfigMap""#,
            r#""automountServiceAccountToken": false"#,
        ] {
            assert_has(&manifest, part);
        }
        let turn = session.must("POST /prompts", json!({ "text": "write a lost\nwait" })).await;
        eventually("it has written", async || {
            session.text("GET /files/a", "").await.contains("lost")
        })
        .await;
        namespace.kubectl(&format!("delete pod {pod} --wait=false"));
        assert_has(&session.until_rest(&turn).await["error"], "its pod was deleted");
        assert_eq!(session.turn("recall\nread a").await["text"], "blue\nsaved");
        assert_has(session.text("GET /logs", "").await, "what came after is lost");

        let turn = session.must("POST /prompts", json!({ "text": "wait" })).await;
        let pod = pod_of(&services, &session.id);
        std::fs::write(
            gateway.path("eviction"),
            json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } })
                .to_string(),
        )
        .unwrap();
        namespace.kubectl(&format!(
            "create --raw /api/v1/namespaces/{}/pods/{pod}/eviction -f {}",
            namespace.0,
            gateway.path("eviction").display()
        ));
        assert_has(&session.until_rest(&turn).await["error"], "its pod was evicted");
        assert_eq!(session.turn("eat 500000000").await["error"]["reason"], "agent_out_of_memory");
    };
    tokio::join!(
        lost,
        refused("pulled", "cannot run the image localhost/missing:1"),
        refused("huge", "Insufficient memory")
    );
}

#[tokio::test]
async fn an_agent_from_npm_is_installed_in_one_pod_and_delivered_to_the_next() {
    let (namespace, services, registry) =
        (Namespace::new(), Services::start().await, Registry::default());
    registry.publish("1.0.0");
    let from_npm = format!(
        "install.registry = '{}'\n{}\nnpm = 'agent'\ncommand = ['agent']",
        serve(registry.routes("http")).await,
        with_tools()
    );
    let gateway = services.node(&[&namespace.settings(), &from_npm]).start().await;
    let mut install = gateway.command("agents");
    install.arg("install");
    run_aside(install).await;
    assert_has(
        &RestSession::create(&gateway, json!({}))
            .await
            .turn("list /opt/acpgate/agent/lib/node_modules/agent")
            .await["text"],
        "built",
    );
}

#[tokio::test]
async fn a_turn_outlives_its_link_and_files_outlive_their_container() {
    let (namespace, services) = (Namespace::new(), Services::start().await);
    let gateway = services
        .node(&[&namespace.settings(), "lifecycle.heartbeat_timeout = '60s'"])
        .start()
        .await;
    let (editor, id) = editor(&gateway.url, &gateway.token).await;
    let pod = namespace
        .kubectl(&format!("get pod {} -o jsonpath={{.metadata.uid}}", pod_of(&services, &id)));
    stream_through(vec![(editor, id.clone())], async { kill_in(&pod, "acpgate\0porter") }).await;

    let session = RestSession { user: User::with_token(&gateway, gateway.token.clone()), id };
    let turn = session.must("POST /prompts", json!({ "text": "write a kept\nwait" })).await;
    eventually("it has written", async || session.text("GET /files/a", "").await.contains("kept"))
        .await;
    kill_in(&pod, "/shim\0");
    assert_eq!(session.until_rest(&turn).await["error"]["reason"], "agent_exited");
    assert_eq!(session.turn("read a").await["text"], "kept");
}

/// Kills the process of that pod whose command line has `words`, as a lack of memory would.
fn kill_in(pod_uid: &str, words: &str) {
    let has = |pid: &i32, file, part| {
        std::fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|text| text.contains(part))
    };
    let mut pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let pid =
        pids.find(|pid| has(pid, "mountinfo", pod_uid) && has(pid, "cmdline", words)).unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::KILL)
        .unwrap();
}
