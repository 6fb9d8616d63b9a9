//! What every backend must do, tried with real sandboxes and the scripted agent of `scripts/test`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::link::wire::Up;
use crate::settings::Mount;

macro_rules! suite {
    ($($module:ident = $kind:ident),* => $cases:tt) => {$(suite!($module, $kind, $cases);)*};
    ($module:ident, $kind:ident, [$($case:ident),*]) => {
        mod $module {$(
            #[tokio::test]
            async fn $case() {
                let host = super::Host::new(super::BackendKind::$kind).await;
                super::timeout(super::Duration::from_secs(90), super::$case(&host)).await.unwrap();
                host.sandboxes.settle().await;
                assert_eq!(host.sandboxes.backend.list().await.unwrap(), []);
            }
        )*}
    };
}

suite!(docker = Docker, local = Local, kubernetes = Kubernetes => [
    the_probe_passes,
    the_agent_is_unprivileged_and_cut_off,
    only_the_workspace_the_home_and_tmp_are_writable_and_the_first_two_last,
    an_exit_is_reported_after_the_last_output,
    a_command_that_cannot_run_is_reported,
    removing_ends_a_sandbox_that_does_not_cooperate,
    the_reconciler_removes_its_own_strays_only,
    an_adopted_sandbox_resumes_its_output_and_takes_each_input_once,
    a_shim_that_is_left_alone_ends_its_sandbox
]);

struct Host {
    sandboxes: Arc<Sandboxes>,
    data_dir: tempfile::TempDir,
    spec: AgentSpec,
}

impl Host {
    async fn new(kind: BackendKind) -> Self {
        // Longer than a socket's path may be.
        let data_dir = tempfile::TempDir::with_prefix("long-".repeat(25)).unwrap();
        let source = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../.cache/bin/scripted-agent");
        let source = source.canonicalize().expect("scripts/test builds the scripted agent");
        let mut spec = AgentSpec::new("scripted", EMPTY_IMAGE, ["/agent"]);
        spec.mounts.push(Mount { source, target: "/agent".into(), writable: false });
        let sandboxes = Self::open(data_dir.path(), kind).await;
        sandboxes.prepare(&spec).await.unwrap();
        Self { sandboxes, data_dir, spec }
    }

    async fn open(data_dir: &Path, kind: BackendKind) -> Arc<Sandboxes> {
        let pods = (kind == BackendKind::Kubernetes).then(|| PodSettings {
            namespace: None,
            image: "localhost/acpgate-test-gateway:1".into(),
            owner: "kube-root-ca.crt".into(),
            require_isolation: false,
            schedule_timeout: Duration::from_secs(80),
            template: json!({}),
            secret: "secret".into(),
        });
        let (choice, limits) =
            (BackendChoice { kind: Some(kind), runtime: None, pods }, Limits::default());
        let budget = Budget::new(&limits);
        Sandboxes::open(data_dir, (choice, None), limits.into(), budget, mpsc::channel(1).0)
            .await
            .unwrap()
    }

    async fn start(&self, spec: &AgentSpec, folder: Option<Folder>) -> (Arc<Sandbox>, Link) {
        self.sandboxes.start(spec, folder.map(Files::Here), (), SandboxId::random()).await.unwrap()
    }
}

fn prompt(script: &str) -> Vec<u8> {
    json!({ "id": 1, "method": "session/prompt", "params": { "prompt": [{ "text": script }] } })
        .to_string()
        .into()
}

/// What the agent says up to the end of its turn, or else how it ended.
async fn listen(link: &mut Link) -> (Vec<String>, Option<String>) {
    let mut said = Vec::new();
    loop {
        link.receive().await.unwrap();
        match link.next_frame().unwrap().unwrap() {
            Up::Stdout(lines) => {
                for message in serde_json::Deserializer::from_slice(lines).into_iter::<Value>() {
                    let Value::String(text) =
                        message.unwrap()["params"]["update"]["content"]["text"].take()
                    else {
                        return (said, None);
                    };
                    said.push(text);
                }
            }
            Up::Heartbeat { .. } | Up::Took(_) => {}
            ending => return (said, Some(format!("{ending:?}"))),
        }
    }
}

async fn run(link: &mut Link, script: &str) -> Vec<String> {
    link.send_input(&prompt(script));
    listen(link).await.0
}

async fn the_probe_passes(host: &Host) {
    host.sandboxes.recover(&HashSet::new()).await.unwrap();
}

async fn the_agent_is_unprivileged_and_cut_off(host: &Host) {
    let own_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (_sandbox, mut link) = host.start(&host.spec, None).await;
    let script = format!(
        "read /proc/self/status\nread /proc/1/comm\nread /proc/1/environ\nread /proc/net/route\nconnect {}\nlist {}",
        own_listener.local_addr().unwrap(),
        host.data_dir.path().display()
    );
    let [status, init, init_env, routes, connected, data_dir] = &run(&mut link, &script).await[..]
    else {
        panic!()
    };

    let uid = host.sandboxes.layout.user.uid;
    assert_ne!(uid, 0);
    for line in [
        &format!("Uid:\t{uid}\t{uid}\t{uid}"),
        "CapPrm:\t0000000000000000",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
    ] {
        assert!(status.contains(line), "{line} is not in {status}");
    }
    assert_eq!(init, "shim\n");
    // A pod is cut off by its NetworkPolicy instead, which the backend tries before each start.
    assert_eq!(routes.lines().count() == 1, !host.sandboxes.are_remote());
    assert!(
        init_env.contains("Permission denied")
            && connected.contains("refused")
            && data_dir.contains("No such file")
    );
}

async fn only_the_workspace_the_home_and_tmp_are_writable_and_the_first_two_last(host: &Host) {
    let (sandbox, mut link) = host.start(&host.spec, None).await;
    let folder = sandbox.folder.clone();
    folder.keep().unwrap();
    assert_eq!(
        run(&mut link, "write a 1\nwrite /home/agent/b 2\nwrite /tmp/c 3").await,
        ["written"; 3]
    );
    for path in ["/new", "/etc/new", "/home/new", "/.acpgate/link/new"] {
        assert!(
            run(&mut link, &format!("write {path} x")).await[0].contains("Read-only"),
            "{path}"
        );
    }
    let id = sandbox.occupancy.sandbox;
    for mount in
        host.sandboxes.layout.mounts(id, &folder, None).iter().filter(|mount| mount.writable)
    {
        host.sandboxes.backend.collect(id, mount).await.unwrap();
    }
    drop(sandbox);

    let (_sandbox, mut link) = host.start(&host.spec, Some(folder)).await;
    assert_eq!(
        run(&mut link, "read /workspace/a\nread /home/agent/b\nlist /tmp").await,
        ["1", "2", ""]
    );
}

async fn an_exit_is_reported_after_the_last_output(host: &Host) {
    let (_sandbox, mut link) = host.start(&host.spec, None).await;
    link.send_input(&prompt("spawn rest\nstream 500\ncrash 7"));
    let (said, ending) = listen(&mut link).await;
    let exit = Up::Exited(7 << 8);
    assert_eq!((said.len(), ending), (501, Some(format!("{exit:?}"))));
}

async fn a_command_that_cannot_run_is_reported(host: &Host) {
    let (_sandbox, mut link) =
        host.start(&AgentSpec::new("wrong", EMPTY_IMAGE, ["/nowhere"]), None).await;
    assert!(listen(&mut link).await.1.unwrap().contains("cannot run /nowhere"));
}

async fn removing_ends_a_sandbox_that_does_not_cooperate(host: &Host) {
    let (sandbox, mut link) = host.start(&host.spec, None).await;
    let (backend, id) = (&host.sandboxes.backend, sandbox.occupancy.sandbox);
    run(&mut link, "spawn rest").await;
    assert_eq!(backend.list().await.unwrap(), [id]);

    backend.remove(id).await.unwrap();
    while link.receive().await.is_ok() {
        link.next_frame();
    }
    backend.remove(id).await.unwrap();
}

async fn the_reconciler_removes_its_own_strays_only(host: &Host) {
    let (_sandbox, mut link) = host.start(&host.spec, None).await;
    let other = Host::new(host.sandboxes.kind).await;
    for sandboxes in [&host.sandboxes, &other.sandboxes] {
        sandboxes.reconcile(&HashSet::new()).await.unwrap();
    }
    assert_eq!(run(&mut link, "say alive").await, ["alive"]);

    let successor = Host::open(host.data_dir.path(), host.sandboxes.kind).await;
    successor.reconcile(&HashSet::new()).await.unwrap();
    assert_eq!(successor.backend.list().await.unwrap(), []);
}

async fn an_adopted_sandbox_resumes_its_output_and_takes_each_input_once(host: &Host) {
    let (sandbox, mut link) = host.start(&host.spec, None).await;
    run(&mut link, "say stored").await;
    let link_offset = link.offset();
    assert_eq!(run(&mut link, "say not stored").await, ["not stored"]);
    let (id, folder) = (sandbox.occupancy.sandbox, sandbox.folder.clone());
    sandbox.leave();
    drop((sandbox, link));

    let successor = Host::open(host.data_dir.path(), host.sandboxes.kind).await;
    successor.reconcile(&HashSet::from([id])).await.unwrap();
    let inputs = vec![(2, prompt("say twice")), (3, prompt("sleep 200\nsay never sent"))];
    let stored = Recovery { state: Vec::new(), link_offset, inputs };
    let sandbox = successor.take_over(&host.spec, folder, (), id, (None, None)).await.unwrap();
    let mut link = successor.resume(&sandbox, &host.spec, &stored).await.unwrap();
    assert_eq!(listen(&mut link).await.0, ["not stored"]);
    assert_eq!(listen(&mut link).await.0, ["never sent"]);
    assert_eq!(run(&mut link, "say new").await, ["new"]);
    drop(sandbox);
    successor.settle().await;
}

async fn a_shim_that_is_left_alone_ends_its_sandbox(host: &Host) {
    let mut spec = host.spec.clone();
    spec.lifecycle.orphan_timeout = Duration::from_millis(300);
    let (sandbox, mut link) = host.start(&spec, None).await;
    run(&mut link, "spawn rest\nsleep 600").await;
    drop(link);
    host.sandboxes.backend.wait(sandbox.occupancy.sandbox).await;
    // A pod that has ended stays listed until a gateway removes it.
    while !host.sandboxes.are_remote() && !host.sandboxes.backend.list().await.unwrap().is_empty() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
