//! Pulling an image, from a real registry on loopback.

use std::process::{Command, Stdio};

use crate::support::*;

#[tokio::test]
async fn a_missing_image_is_pulled_with_progress_and_its_entrypoint_is_ignored() {
    let (_reserved, port) = closed_port();
    let image = format!("127.0.0.1:{port}/scripted");
    let installation = Installation::new(&format!(
        "[agents.pulled]\nimage = '{image}'\ncommand = ['scripted-agent']"
    ));
    let settings = json!({
        "version": "0.1",
        "http": { "addr": format!("127.0.0.1:{port}") },
        "storage": { "filesystem": { "rootdirectory": installation.path("registry") } },
    });
    std::fs::write(installation.path("registry.yml"), settings.to_string()).unwrap();
    let mut registry = tokio::process::Command::new("docker-registry");
    registry
        .arg("serve")
        .arg(installation.path("registry.yml"))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let _registry = registry.kill_on_drop(true).spawn().unwrap();
    eventually("the registry listens", async || {
        tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;

    let (archive, agent) = (installation.path("image.tar"), acpgate_tests::scripted_agent());
    run(Command::new("tar")
        .arg("-cf")
        .arg(&archive)
        .arg("-C")
        .arg(agent.parent().unwrap())
        .arg("scripted-agent"));
    let changes = [
        "--change",
        "ENV PATH=/",
        "--change",
        r#"ENTRYPOINT ["/nothing"]"#,
        "--change",
        r#"CMD ["--exit"]"#,
    ];
    docker(&[&["import"], &changes[..], &[archive.to_str().unwrap(), &image]].concat());
    docker(&["push", &image]);
    docker(&["rmi", &image]);

    let gateway = installation.start().await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("pulled"), WebSocket).await;
    assert_eq!(client.run(&session, "say pulled").await, "pulled");
    assert_has(gateway.log(), r#""message":"pulled the image""#);
    drop(gateway);
    docker(&["rmi", "--force", &image]);
}
