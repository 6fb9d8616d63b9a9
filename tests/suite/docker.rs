//! What only the Docker backend does: limits, labels, and what a container's fate is reported as.

use crate::support::*;

fn container(gateway: &Gateway) -> String {
    let [sandbox] = &gateway.sandboxes()[..] else { panic!("there is not one sandbox") };
    docker(&[
        "ps",
        "--quiet",
        "--filter",
        &format!("label=acpgate.sandbox={sandbox}"),
        "--filter",
        "label=acpgate.agent=scripted",
    ])
}

#[tokio::test]
async fn a_live_container_reads_back_its_user_capabilities_root_limits_and_lack_of_network() {
    let limits = "memory = '96MiB'\ncpus = 0.5\nprocesses = 40\ntmp = '4MiB'";
    let (gateway, mut client, session) = session(&format!("[agents.scripted]\n{limits}")).await;

    let status = client.run(&session, "read /proc/self/status").await;
    let field = |name: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
    };
    let uid = Some(rustix::process::geteuid().as_raw())
        .filter(|uid| *uid != 0)
        .unwrap_or(65532)
        .to_string();
    assert_eq!(field("Uid:"), [&uid; 4]);
    for capabilities in ["CapEff:", "CapPrm:", "CapBnd:"] {
        assert_eq!(field(capabilities), ["0000000000000000"]);
    }
    assert_eq!((field("NoNewPrivs:"), field("Seccomp:")), (vec!["1"], vec!["2"]));

    for path in ["/new", "/etc/new", "/.acpgate/link/new"] {
        assert_has(client.run(&session, &format!("write {path} x")).await, "Read-only file system");
    }
    assert_has(client.run(&session, "fill /tmp/big 5000000").await, "No space left");

    // One of each pair exists, by the version of cgroups.
    for (files, value) in [
        (["memory.max", "memory/memory.limit_in_bytes"], "100663296"),
        (["cpu.max", "cpu/cpu.cfs_quota_us"], "50000"),
        (["pids.max", "pids/pids.max"], "40"),
    ] {
        client
            .prompt(&session, &files.map(|file| format!("read /sys/fs/cgroup/{file}")).join("\n"))
            .await
            .unwrap();
        let said = client.said();
        assert!(said.iter().any(|text| text.split_whitespace().next() == Some(value)), "{said:?}");
    }
    assert_has(
        client.run(&session, &"spawn rest\n".repeat(45)).await,
        "Resource temporarily unavailable",
    );

    let session = client.new_session().await.unwrap();
    let routes = client.run(&session, "read /proc/net/route").await;
    assert_eq!(routes.lines().count(), 1, "only the heading: {routes}");
    let own_listener = gateway.url.replace("http://", "");
    assert_has(
        client.run(&session, &format!("connect {own_listener}")).await,
        "Connection refused",
    );
}

/// Case 25.
#[tokio::test]
async fn running_out_of_memory_is_named_with_the_limit() {
    let (_gateway, mut client, session) = session("agents.scripted.memory = '48MiB'").await;
    client.run(&session, "remember blue").await;
    for script in ["eat 200000000", "work eat 200000000\nfail", "work eat 200000000\ncrash 1"] {
        let killed = client.prompt(&session, script).await;
        assert_eq!(reason(&killed), "agent_out_of_memory", "{script}");
        assert_has(killed.unwrap_err(), "48.0 MiB");
    }
    assert_eq!(client.run(&session, "work eat 200000000\nrecall").await, "blue\n");
}

#[tokio::test]
async fn a_frozen_container_is_unresponsive_and_a_removed_one_has_exited() {
    let (gateway, mut client, session) = session("lifecycle.heartbeat_timeout = '4s'").await;
    for (verb, expected) in
        [(&["pause"][..], "agent_unresponsive"), (&["rm", "--force"], "agent_exited")]
    {
        let turn = client.start_turn(&session, "hang").await;
        let container = container(&gateway);
        docker(&[verb, &[&container]].concat());
        assert_eq!(reason(&client.finish(turn).await), expected);
        until_asleep(&gateway).await;
        assert_eq!(docker(&["ps", "--all", "--quiet", "--filter", &format!("id={container}")]), "");
    }
    assert_eq!(client.run(&session, "say fine").await, "fine");
}

/// Case 27.
#[tokio::test]
async fn a_missing_image_is_named_and_hurts_no_other_agent() {
    let (_ours, port) = closed_port();
    for image in [format!("127.0.0.1:{port}/nothing:1"), "localhost/never-built:1".into()] {
        let (gateway, mut working, session) =
            session(&format!("agents.broken = {{ image = '{image}', command = ['x'] }}")).await;
        let refused =
            Client::connect(&gateway.endpoint("broken"), WebSocket).await.new_session().await;
        assert_eq!(reason(&refused), "agent_start_failed");
        assert_has(refused.unwrap_err(), &format!("the image {image} is missing"));
        assert_eq!(working.run(&session, "say fine").await, "fine");
    }
}

#[tokio::test]
async fn the_gateway_is_not_ready_while_docker_is_away() {
    let mut installation = Installation::new("");
    let socket = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])
        .replace("unix://", "");
    let relay = tokio::net::UnixListener::bind(installation.path("docker.sock")).unwrap();
    installation.env.push((
        "DOCKER_HOST".into(),
        format!("unix://{}", installation.path("docker.sock").display()),
    ));
    let relay = tokio::spawn(async move {
        let mut streams = tokio::task::JoinSet::new();
        while let Ok((mut near, _)) = relay.accept().await {
            let mut far = tokio::net::UnixStream::connect(&socket).await.unwrap();
            streams.spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let gateway = installation.start().await;
    until_asleep(&gateway).await;
    let status = async |path| {
        gateway
            .endpoint("")
            .http(Http1)
            .get(format!("{}/{path}", gateway.url))
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!(status("readyz").await, 200);

    relay.abort();
    eventually("it is not ready", async || status("readyz").await == 503).await;
    assert_eq!(status("healthz").await, 200);
}
