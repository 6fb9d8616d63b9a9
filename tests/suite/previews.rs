//! Previews, of a server that answers with the request that it got.

use futures_util::StreamExt;
use reqwest::Url;

use crate::support::*;

pub(crate) const SERVER: &str = r#"
import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("set-cookie", "app=1; Domain=localhost; Path=/")
        self.send_header("set-cookie", "acpgate-preview=theirs")
        self.send_header("location", "http://localhost:3000/next")
        self.end_headers()
        self.wfile.write(f"{self.path}\n{self.headers}".encode() + self.rfile.read(int(self.headers["content-length"] or 0)))
        self.rfile.read(int(self.path == "/endless"))
    do_POST = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Echo)
open("ready", "w")
server.serve_forever()
"#;

async fn start(settings: &str) -> (Gateway, RestSession) {
    let gateway = Installation::layered(&[&with_shell(), settings]).start().await;
    let session = RestSession::create(&gateway, json!({})).await;
    session.bytes("PUT /files/server.py", SERVER).await;
    session.sh("python3 server.py & until [ -e ready ]; do sleep 0.05; done").await;
    (gateway, session)
}

struct Preview {
    link: Url,
    cookie: String,
    http: reqwest::Client,
}

impl Preview {
    async fn open(
        gateway: &Gateway,
        session: &RestSession,
        body: Value,
        transport: Transport,
    ) -> Self {
        let link: Url =
            session.must("POST /previews", body).await["url"].as_str().unwrap().parse().unwrap();
        let address = gateway.url.replace("http://", "").parse().unwrap();
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .resolve(link.host_str().unwrap(), address);
        let http = if matches!(transport, Http2) { http.http2_prior_knowledge() } else { http }
            .build()
            .unwrap();
        let moved = http.get(link.clone()).send().await.unwrap();
        assert_eq!(moved.headers()["location"], link.join("/").unwrap().as_str());
        assert_has(moved.headers()["set-cookie"].to_str().unwrap(), "HttpOnly");
        Self {
            cookie: moved.headers()["set-cookie"]
                .to_str()
                .unwrap()
                .split(';')
                .next()
                .unwrap()
                .into(),
            link,
            http,
        }
    }

    fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.http
            .get(self.link.join(path).unwrap())
            .header("cookie", format!("mine=1; {}", self.cookie))
    }
}

async fn status(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn the_server_gets_requests_for_localhost_and_no_credential_of_the_gateways() {
    let (gateway, session) = start("").await;
    for transport in [Http1, Http2] {
        let preview = Preview::open(&gateway, &session, json!({ "port": 3000 }), transport).await;
        let request = preview
            .get("/v1/sessions?a=b")
            .bearer_auth(&gateway.token)
            .header("referer", preview.link.as_str());
        let response = request.body("x".repeat(3_000_000)).send().await.unwrap();
        assert_eq!(Vec::from_iter(response.headers().get_all("set-cookie")), ["app=1; Path=/"]);
        assert_eq!(response.headers()["location"], preview.link.join("/next").unwrap().as_str());
        let seen = response.text().await.unwrap();
        let (head, body) = seen.split_once("\n\n").unwrap();
        for line in ["/v1/sessions?a=b\n", "host: localhost:3000\n", "cookie: mine=1\n"] {
            assert_has(head.to_lowercase(), line);
        }
        assert!(!head.contains("eyJ") && body.len() == 3_000_000, "{head}");
        assert_has(
            preview
                .get("/")
                .bearer_auth("the-apps-own")
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
            "the-apps-own",
        );
    }
}

#[tokio::test]
async fn a_grant_opens_one_port_for_a_while_and_nothing_else() {
    let (gateway, session) = start("agents.scripted.ports = [4096]").await;
    let open = async |body| Preview::open(&gateway, &session, body, Http1).await;
    let (preview, other) =
        (open(json!({ "port": 3000 })).await, open(json!({ "port": 3001 })).await);
    let (root, grant) =
        (preview.link.join("/").unwrap(), preview.cookie.split_once('=').unwrap().1);
    assert_eq!(status(other.get("/")).await, 502);
    for cookie in ["", &other.cookie, &format!("acpgate-preview={}", gateway.token)] {
        assert_eq!(
            status(
                preview.http.get(root.clone()).header("cookie", cookie).bearer_auth(&gateway.token)
            )
            .await,
            401
        );
    }
    assert_eq!(User::with_token(&gateway, grant.into()).status("GET /v1/sessions").await, 401);
    assert_eq!(
        status(preview.get("/").header("origin", other.link.origin().ascii_serialization())).await,
        403
    );
    assert_eq!(status(preview.get("/").header("sec-fetch-site", "same-site")).await, 403);

    let shim: u16 = session.sh("echo ${HTTP_PROXY##*:}").await.trim().parse().unwrap();
    for port in [0, shim, 4096] {
        assert_eq!(
            session.user.send(&session.line("POST /previews"), json!({ "port": port })).await.0,
            403
        );
    }
    let brief = open(json!({ "port": 3000, "ttlMs": 3000 })).await;
    assert!(brief.get("/endless").send().await.unwrap().bytes().await.is_err());
    assert_eq!(status(brief.get("/")).await, 401);
}

#[tokio::test]
async fn a_grant_outlives_a_restart_and_ends_with_its_share_or_its_token() {
    let (mut gateway, session) = start("").await;
    session.must("POST /shares", json!({ "subject": "bob", "access": "drive" })).await;
    let bob = RestSession {
        user: User::new(&gateway, "acme", "bob", "sessions"),
        id: session.id.clone(),
    };
    let (mut anns, mut bobs) = (
        Preview::open(&gateway, &session, json!({ "port": 3000 }), Http1).await,
        Preview::open(&gateway, &bob, json!({ "port": 3000 }), Http1).await,
    );
    gateway.restart(Signal::TERM).await;
    let port = gateway.url.parse::<Url>().unwrap().port();
    anns.link.set_port(port).and(bobs.link.set_port(port)).unwrap();
    eventually("the sandbox is adopted", async || status(bobs.get("/")).await == 200).await;

    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let open = bobs.get("/endless").send().await.unwrap();
    admin.must(&session.line("DELETE /shares/bob"), Value::Null).await;
    assert!(open.bytes().await.is_err());
    assert_eq!(status(bobs.get("/")).await, 404);
    let mut open = anns.get("/endless").send().await.unwrap().bytes_stream();
    admin
        .must("POST /v1/tenants/acme/revocations", json!({ "token": session.user.endpoint.token }))
        .await;
    while open.next().await.unwrap().is_ok() {}
    assert_eq!(status(anns.get("/")).await, 401);
}

#[tokio::test]
async fn previews_lie_below_the_configured_domain() {
    let gateway = Gateway::start("previews.url = 'https://*.preview.example'").await;
    let session = RestSession::create(&gateway, json!({})).await;
    let link: Url = session.must("POST /previews", json!({ "port": 80 })).await["url"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        link.scheme() == "https" && link.host_str().unwrap().ends_with(".preview.example"),
        "{link}"
    );
    let http = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    let moved = http
        .get(format!("{}/?{}", gateway.url, link.query().unwrap()))
        .header("host", link.host_str().unwrap())
        .send()
        .await
        .unwrap();
    assert!(moved.headers()["set-cookie"].to_str().unwrap().starts_with("__Host-"));
}
