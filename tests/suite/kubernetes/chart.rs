//! The Helm chart, installed for real.

use acpgate_tests::real::{self, MODEL_KEY, MockModel};

use super::*;

/// The cluster has no Service routing, so this does what that would.
async fn route_to_ready_pods(namespace: &Namespace, balancer: &Proxy) {
    let mut known = Vec::new();
    loop {
        let mut get = Command::new("kubectl");
        get.args(["--namespace", &namespace.0, "get", "endpointslices", "-o", "json"]);
        let slices: Value = serde_json::from_str(&run_aside(get).await).unwrap();
        let all = slices["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|slice| slice["endpoints"].as_array())
            .flatten();
        let ready = Vec::from_iter(
            all.filter(|pod| pod["conditions"]["ready"] == true)
                .map(|pod| format!("{}:8080", pod["addresses"][0].as_str().unwrap())),
        );
        if ready != std::mem::replace(&mut known, ready.clone()) {
            balancer.point_at_all(ready);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test]
async fn the_chart_runs_claude_in_a_pod_and_a_rolling_restart_under_20_turns_loses_and_doubles_nothing()
 {
    let (gateways, sandboxes, services, model) =
        (Namespace::new(), Namespace::new(), Services::start().await, MockModel::start().await);
    // The gateways get Claude from the host, since this cluster cannot reach npm.
    gateways
        .kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce-", gateways.0));
    let installed = Installation::with_real("claude", &model, "").await;
    let tools = installed.path("data/tools/versions").canonicalize().unwrap();
    let versions: Value =
        serde_json::from_slice(&std::fs::read(tools.with_file_name("versions.json")).unwrap())
            .unwrap();
    let mounts = [("agent", &versions["agents"]["claude"]["folder"]), ("node", &versions["node"])];
    let claude = json!({
        "preset": "claude", "image": real::IMAGE, "npm": false, "warm": 0, "lifecycle": { "start_timeout": "80s" },
        "base_url": Proxy::apart(services.address.clone(), model.url.clone()).await.url, "env": { "PATH": "/opt/agent/bin:/opt/node/bin:$PATH" },
        "mounts": mounts.map(|(name, folder)| json!({ "source": format!("/tools/{}", folder.as_str().unwrap()), "target": format!("/opt/{name}") })),
    });
    let scripted =
        json!({ "image": IMAGE, "command": ["scripted-agent"], "warm": 0, "memory": "128MiB" });
    let values = json!({
        "image": { "repository": "localhost/acpgate-test-gateway", "tag": "1" },
        "secretName": "keys", "snapshots": services.snapshots_url(), "sandboxNamespace": sandboxes.0, "requireIsolation": false,
        "apiServer": { "host": services.address, "port": 6443 }, "resources": { "requests": { "cpu": "10m" } },
        "extraVolumes": [{ "name": "tools", "hostPath": { "path": tools } }],
        "extraVolumeMounts": [{ "name": "tools", "mountPath": "/tools", "readOnly": true }],
        "config": { "agents": { "claude": claude, "scripted": scripted } },
    });
    let node = services.node(&[]);
    std::fs::write(node.path("values.json"), values.to_string()).unwrap();
    let literals = services
        .env()
        .into_iter()
        .chain([("ANTHROPIC_API_KEY".into(), MODEL_KEY.into())])
        .map(|(name, value)| format!("--from-literal={name}={value}"));
    run(Command::new("kubectl")
        .args(["--namespace", &gateways.0, "create", "secret", "generic", "keys"])
        .args(literals));
    let mut install = Command::new("helm");
    install
        .args(["install", "acpgate", "--wait", "--namespace", &gateways.0, "--values"])
        .arg(node.path("values.json"));
    install.arg(acpgate_tests::repository().join("conf/helm/acpgate"));
    run_aside(install).await;

    let (balancer, token) =
        (Proxy::apart("127.0.0.1".into(), String::new()).await, node.token("acme", "ann", "1h"));
    let work = async {
        let ann = User::of(&balancer.url, "claude", &token);
        eventually("a gateway answers", async || ann.request("GET /readyz").send().await.is_ok())
            .await;
        let (mut client, session) = ann.session().await;
        client.run_allowing(&session, "claude-edit").await;
        let session = RestSession { user: ann, id: session };
        assert_eq!(session.text("GET /files/hello.txt", "").await, "200 hello\n");
        session.must("DELETE", Value::Null).await;

        let mut editors = Vec::new();
        for _ in 0..5 {
            editors.extend(join_all((0..4).map(|_| editor(&balancer.url, &token))).await);
        }
        let (before, pods) =
            (gateways.kubectl("get pods -o name"), sandboxes.kubectl("get pods -o name"));
        let restart = async {
            gateways.kubectl("rollout restart deployment/acpgate");
            for old in before.lines() {
                let mut wait = Command::new("kubectl");
                wait.args([
                    "--namespace",
                    &gateways.0,
                    "wait",
                    "--for=delete",
                    "--timeout=5m",
                    old,
                ]);
                run_aside(wait).await;
            }
        };
        stream_through(editors, restart).await;
        let after = sandboxes.kubectl("get pods -o name");
        assert_eq!(pods.lines().filter(|pod| after.contains(pod)).count(), 20);
    };
    tokio::select! {
        () = work => {}
        () = route_to_ready_pods(&gateways, &balancer) => {}
    }
}
