//! The command line: `serve` with and without a configuration, `token` and `check`.

use std::process::Command;

use crate::support::*;

async fn failure_to_start(installation: &Installation) -> String {
    installation
        .try_start(installation.command("serve"))
        .await
        .err()
        .expect("the start fails")
        .to_string()
}

#[tokio::test]
async fn a_busy_port_fails_the_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    assert_has(
        failure_to_start(&Installation::new(&format!("listen = '{address}'"))).await,
        &format!("cannot listen on {address}"),
    );
}

#[tokio::test]
async fn two_gateways_cannot_open_one_data_folder() {
    let (gateway, mut client, session) = session("").await;
    assert_has(failure_to_start(&gateway).await, "another gateway is using");
    assert_eq!(client.run(&session, "say fine").await, "fine");
}

#[tokio::test]
async fn a_configured_backend_that_is_down_is_an_error_and_no_reason_to_use_another() {
    let mut installation = Installation::new("sandbox.backend = 'docker'");
    installation
        .env
        .push(("DOCKER_HOST".into(), format!("unix://{}", installation.path("no.sock").display())));
    assert_has(failure_to_start(&installation).await, "Docker does not answer");
}

#[tokio::test]
async fn with_no_agents_configured_it_offers_the_demo_and_prints_a_command_that_works() {
    let installation = Installation::new("");
    let config = std::fs::read_to_string(installation.path("acpgate.toml")).unwrap();
    let mut config: toml::Table = config.parse().unwrap();
    config.retain(|key, _| !key.contains("agent"));
    std::fs::write(installation.path("acpgate.toml"), config.to_string()).unwrap();
    let mut serve = installation.command("serve");
    serve.env_remove("ANTHROPIC_API_KEY").env_remove("OPENAI_API_KEY").env_remove("GEMINI_API_KEY");

    let gateway = installation.try_start(serve).await.unwrap();
    assert_has(&gateway.greeting, "claude: skipped, because ANTHROPIC_API_KEY is not set");
    let commands = gateway.greeting.split_once("Try:").unwrap().1;
    let mut shell = Command::new("sh");
    assert_has(
        run(shell.args(["-c", commands]).env("XDG_STATE_HOME", gateway.path("state"))),
        "I am the demo agent",
    );
}

#[test]
fn token_prints_one_line_and_needs_no_agents_key() {
    let installation =
        Installation::new("agents.claude = { preset = 'claude', api_key = { env = 'NOT_SET' } }");
    let mut command = installation.command("token");
    let printed = run(command.args([
        "--tenant",
        "t",
        "--subject",
        "s",
        "--scope",
        "operator",
        "--scope",
        "tenant:admin",
        "--ttl",
        "90s",
    ]));
    let claims =
        jsonwebtoken::dangerous::insecure_decode::<Value>(printed.strip_suffix('\n').unwrap())
            .unwrap()
            .claims;
    assert_eq!(
        (&claims["tenant"], &claims["sub"], &claims["scope"]),
        (&json!("t"), &json!("s"), &json!("operator tenant:admin"))
    );
    assert!(
        (90..=91).contains(&(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap()))
    );
}

#[test]
fn check_names_the_file_the_line_and_the_key() {
    let installation = Installation::new("");
    let agent = "[agents.a]\nimage = 'i'\ncommand = ['c']\n";
    for (text, expected) in [
        ("listen = '127.0.0.1:1'\nlisen = 1".into(), "2: lisen: unknown field"),
        ("[lifecycle]\n\nidle_ttl = 'soon'".into(), "3: lifecycle.idle_ttl: invalid value"),
        (
            "[lifecycle]\nheartbeat_timeout = '0s'".into(),
            "2: lifecycle.heartbeat_timeout: it must be from",
        ),
        ("[sandbox]\nbackend = 'vm'".into(), "2: sandbox.backend: unknown variant"),
        ("[sandbox]\nmax_agents = 0".into(), "2: sandbox.max_agents: invalid value"),
        ("\nlisten = ".into(), "2: "),
        ("listen = '0.0.0.0:1'".into(), "1: listen: beyond loopback"),
        (
            "\nbehind_tls_proxy = true\nsandbox.backend = 'local'".into(),
            "3: sandbox.backend: the local backend",
        ),
        (
            "[[permissions.rules]]\naction = 'deny'\nkind = 'exec'".into(),
            "1: permissions.rules[0]: \"exec\" is not one of",
        ),
        ("[permissions]\npolicy = 'never'".into(), "2: permissions.policy: unknown variant"),
        (
            "[[auth.issuers]]\naudience = 'a'\nissuer = 'http://id.example.com'".into(),
            "3: auth.issuers.0.issuer: it must be an https URL",
        ),
        ("[tenants.a]\n\nmax_disk = 'lots'".into(), "3: tenants.a.max_disk: "),
        (
            "[tenants.a]\nagents = ['nobody']".into(),
            "2: tenants.a.agents: no agent is named nobody",
        ),
        (
            "[tenants.a]\nmodel_keys.demo = 'sk-pasted'".into(),
            "2: tenants.a.model_keys.demo: give a secret as",
        ),
        ("[egress]\nproxy = 'sk-pasted:3128'".into(), "2: egress.proxy: it must be an http:// URL"),
        (format!("{agent}allow_hosts = ['https://x']"), "4: agents.a.allow_hosts: "),
        (format!("{agent}routes = ['x']"), "4: agents.a.routes: there is no [routes.x]"),
        ("default_agent = 'b'".into(), "1: default_agent: no agent"),
        ("[tls]\ncert = 'none.pem'\nkey = 'k'".into(), "2: tls.cert: cannot read"),
        (
            "[agents.a]\npreset = 'nope'".into(),
            "2: agents.a.preset: choose one of claude, codex, demo",
        ),
        ("\n[agents.a]\nimage = 'i'".into(), "2: agents.a.command: give a command"),
        (
            "[agents.a]\npreset = 'claude'\napi_key = { env = 'NOT_SET' }".into(),
            "3: agents.a.api_key: NOT_SET is not set",
        ),
        (
            "[agents.a]\npreset = 'claude'\napi_key = 'sk-pasted'".into(),
            "3: agents.a.api_key: give a secret as",
        ),
        (format!("{agent}memory = 'lots'"), "4: agents.a.memory: "),
        (format!("{agent}mounts = [{{ source = 'none', target = '/x' }}]"), "4: agents.a.mounts: "),
        (format!("{agent}lifecycle.idle = '1s'"), "4: agents.a.lifecycle.idle: unknown field"),
    ] {
        std::fs::write(installation.path("acpgate.toml"), &text).unwrap();
        let output = installation.command("check").output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && !stderr.contains("sk-pasted"), "{text}");
        assert_has(stderr, &format!("acpgate.toml:{expected}"));
    }
}

#[test]
fn a_key_that_is_not_the_certificates_is_refused() {
    let (installation, other) = (Installation::new(TLS), Installation::new(""));
    certify(&installation);
    certify(&other);
    std::fs::copy(other.path("key.pem"), installation.path("key.pem")).unwrap();
    assert_has(
        String::from_utf8_lossy(&installation.command("check").output().unwrap().stderr),
        "tls.key: it is not the certificate's key",
    );
}

#[test]
fn every_example_configuration_is_valid() {
    let mut installation = Installation::new("");
    installation.env.push(("ANTHROPIC_API_KEY".into(), "key".into()));
    certify(&installation);
    let files = std::fs::read_dir(acpgate_tests::repository().join("conf"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let examples: Vec<_> = files
        .filter(|path| path.extension().is_some_and(|extension| extension == "toml"))
        .collect();
    assert!(!examples.is_empty());
    for example in examples {
        std::fs::copy(example, installation.path("acpgate.toml")).unwrap();
        run(&mut installation.command("check"));
    }
}
