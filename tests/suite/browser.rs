//! A real Vite dev server in a sandbox, seen in Chromium.

use std::process::Command;

use crate::support::*;

#[tokio::test]
async fn vite_loads_through_a_preview_and_reloads_a_module_in_place() {
    let interop = acpgate_tests::repository().join("tests/interop");
    let modules = format!(
        "mounts = [{{ source = {:?}, target = '/node_modules' }}, ",
        interop.join("node_modules")
    );
    let gateway = Gateway::start(&with_tools().replace("mounts = [", &modules)).await;
    let session = RestSession::create(&gateway, json!({})).await;
    let main = "import text from './text.js';
        const show = (text) => (document.querySelector('h1').textContent = text);
        show(text);
        import.meta.hot.accept('./text.js', (module) => show(module.default));";
    for (name, text) in [
        ("index.html", "<h1></h1><script type=module src=/main.js></script>"),
        ("main.js", main),
        ("text.js", "export default 'first'"),
    ] {
        session.bytes(&format!("PUT /files/{name}"), text).await;
    }
    session.turn("sh /node_modules/.bin/vite >/tmp/log 2>&1 & until grep -q ready /tmp/log; do sleep 0.1; done").await;
    let preview = session.must("POST /previews", json!({ "port": 5173 })).await;

    let mut node = Command::new("node");
    node.arg(interop.join("browser.mjs"))
        .args([sh(&interop, "command -v chromium").trim(), preview["url"].as_str().unwrap()]);
    node.arg(format!("{}/v1/sessions/{}/files/text.js", gateway.url, session.id))
        .env("TOKEN", &gateway.token);
    let seen: Value = serde_json::from_str(&run(&mut node)).unwrap();
    assert_eq!(
        seen,
        json!({ "before": "first", "after": "second", "isSamePage": true, "cookie": "", "query": "" })
    );
}
