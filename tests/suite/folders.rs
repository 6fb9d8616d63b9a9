//! A local folder, through `run --dir` and `connect --dir`.

use std::path::PathBuf;

use acpgate_tests::Wire;

use crate::support::*;

/// A gateway, and a project that `script` has filled.
async fn project(script: &str) -> (Gateway, PathBuf) {
    let gateway = Gateway::start(&with_shell()).await;
    sh(gateway.path(""), &format!("mkdir 'my app' outside; cd 'my app'; git init -q; {script}"));
    let folder = gateway.path("my app").canonicalize().unwrap();
    (gateway, folder)
}

/// The exit status, and all that it printed.
fn run_in(gateway: &Gateway, words: &[&str]) -> (i32, String) {
    let output = gateway
        .client("run")
        .args(["--dir", "."])
        .args(words)
        .current_dir(gateway.path("my app"))
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stderr, output.stdout].concat()).unwrap(),
    )
}

fn session_of(printed: &str) -> &str {
    printed.lines().next().unwrap().strip_prefix("Session ").unwrap()
}

async fn editor(gateway: &Gateway) -> (Client, String) {
    let mut command = gateway.client("connect");
    command.args(["--dir", "."]).current_dir(gateway.path("my app"));
    let mut editor = Client::on(Wire::launch(command).unwrap()).initialized(json!({})).await;
    let session = editor.new_session().await.unwrap();
    (editor, session)
}

#[tokio::test]
async fn run_uploads_what_is_not_ignored_and_applies_only_when_told() {
    let (gateway, folder) = project("echo .env >.gitignore; echo key >.env; echo 1 >a; echo 1 >b; mkdir d; echo 1 >d/c; chmod 600 a").await;
    let (status, printed) = run_in(
        &gateway,
        &["sh ls -A | xargs; echo 2 >a; rm -r d; echo 2 >d; chmod +x b; ln -s a l"],
    );
    assert_has(&printed, "\n.gitignore a b d\n");
    assert_eq!((status, sh(&folder, "cat a d/c")), (0, "1\n1\n".into()));

    sh(&folder, "echo local >new");
    let (status, printed) =
        run_in(&gateway, &["--apply", "--session", session_of(&printed), "sh cat new >copy"]);
    assert_eq!(status, 0, "{printed}");
    assert_eq!(sh(&folder, "cat l d copy .env; stat -c %a a b"), "2\n2\nlocal\nkey\n600\n755\n");

    let (_, printed) = run_in(&gateway, &["sh rm copy"]);
    assert_eq!(
        run(gateway.client("sessions").args(["apply", session_of(&printed)]).current_dir(&folder)),
        "Applied copy\n"
    );
    assert!(!folder.join("copy").exists());
}

#[tokio::test]
async fn an_editor_gets_the_edits_and_its_own_paths_and_loses_no_edit_of_its_own() {
    let (gateway, folder) =
        project("for name in a both gone dropped; do echo 1 >$name; done").await;
    let (mut editor, session) = editor(&gateway).await;
    let call = json!({ "sessionUpdate": "tool_call", "toolCallId": "1", "title": "Edit", "locations": [{ "path": "/workspace/a" }] });
    editor.prompt(&session, &format!("sh echo agent >>a\nupdate {call}")).await.unwrap();
    assert_eq!(editor.updates("tool_call")[0]["locations"][0]["path"], json!(folder.join("a")));
    assert_eq!(sh(&folder, "cat a"), "1\nagent\n");

    sh(&folder, "echo between >>a; rm dropped");
    let link = json!({ "type": "resource_link", "name": "a", "uri": format!("file://{}/a", folder.display()).replace(' ', "%20") });
    let script = json!({ "type": "text", "text": "received session/prompt\nsh cat a; ls | xargs; echo agent >both; rm gone\nask" });
    let turn = editor
        .start("session/prompt", json!({ "sessionId": session, "prompt": [script, link] }))
        .await;
    let question = editor.question().await;
    sh(&folder, "echo mine >both; echo mine >gone");
    editor.answer(&question, "allow_once").await;
    editor.finish(turn).await.unwrap();
    let said = editor.said().concat();
    // The agent repeats the link, and its words are mapped back. So the journal is asked.
    let mut plain = User::new(&gateway, "me", "me", "sessions").connect().await;
    plain.load(&session).await.unwrap();
    assert_has(plain.said().concat(), r#""uri":"file:///workspace/a""#);
    for part in [
        "1\nagent\nbetween\na both gone\n",
        "\"both\" has changed here too",
        "\"gone\" has changed here",
    ] {
        assert_has(&said, part);
    }
    assert_eq!(sh(&folder, "cat both both.acpgate-conflict gone"), "mine\nagent\nmine\n");
    assert_eq!(
        editor.run(&session, "sh cat both gone; ls | xargs").await,
        "mine\nmine\na both gone\n"
    );
}

#[tokio::test]
async fn applying_never_writes_git_through_a_link_or_outside() {
    let (gateway, folder) =
        project("printf 'out\\n.env\\n' >.gitignore; ln -s ../outside out; echo key >.env").await;
    let config = sh(&folder, "cat .git/config");
    let script = "sh : >.gitignore; mkdir -p .git .GIT out d; echo x | tee .git/config .GIT/config out/file .env fine; ln -s /etc/passwd abs; ln -s ../../x d/up; ln -s .git/config own; ln -s fine/../.. round";
    let (status, printed) = run_in(&gateway, &["--apply", script]);
    assert_eq!(status, 4, "{printed}");
    assert_eq!(
        sh(&folder, "LC_ALL=C ls -A . ../outside | xargs; cat .env"),
        ".: .env .git .gitignore fine out ../outside:\nkey\n"
    );
    assert_eq!(sh(&folder, "cat .git/config"), config);

    // The agent's .gitignore hides nothing now, and still the key stays here.
    assert_has(printed, "uncovers 2 of your ignored files");
    assert_has(run_in(&gateway, &["sh ls -A | xargs"]).1, "\n.gitignore fine\n");
}

#[tokio::test]
async fn a_file_that_the_agent_only_ignores_is_not_taken_for_deleted() {
    let (gateway, folder) = project("echo 1 >a").await;
    assert_eq!(run_in(&gateway, &["--apply", "sh echo a >.gitignore"]).0, 0);
    assert_eq!(sh(&folder, "cat a .gitignore"), "1\na\n");
}

#[tokio::test]
async fn a_prompt_whose_files_cannot_be_uploaded_fails_and_does_not_run() {
    let gateway = Gateway::start("limits.disk = '1MiB'").await;
    sh(gateway.path(""), "mkdir 'my app'; head -c 900K /dev/zero >'my app/big'");
    let (mut editor, session) = editor(&gateway).await;
    assert_has(editor.prompt(&session, "say ran").await.unwrap_err(), "expands to more than");
    sh(gateway.path("my app"), "rm big");
    assert_eq!(editor.run(&session, "say again").await, "again");
}

#[tokio::test]
async fn run_starts_from_a_repository() {
    let host = GitHost::start("echo cloned >a").await;
    let secret = "routes.git.secret.env = 'GIT_TOKEN'";
    let mut installation =
        Installation::layered(&[&with_shell(), &host.route_for("scripted"), secret]);
    installation.env.push(("GIT_TOKEN".into(), "planted-one".into()));
    let gateway = installation.start().await;
    let mut command = gateway.client("run");
    command.args(["--git", &format!("{}/app.git", host.url), "--ref", "main", "read a"]);
    assert_eq!(run_aside(command).await, "cloned\n");
}

#[tokio::test]
async fn what_only_the_local_rules_ignore_stays_on_its_side_whatever_the_agent_does_to_them() {
    let (gateway, folder) = project("printf '.env\\nbuilt\\nkeys\\n' >.git/info/exclude; mkdir -p api/keys; touch api/a api/.env api/keys/old").await;
    let (mut editor, session) = editor(&gateway).await;
    editor.run(&session, "sh touch built").await;
    assert_has(editor.run(&session, "sh touch api/.jj").await, "uncovers 2");
    sh(&folder, "touch api/keys/new; [ ! -e built ]");
    assert_eq!(
        editor.run(&session, "sh find . -type f | LC_ALL=C sort | xargs").await,
        "./api/.jj ./api/a ./built\n"
    );
}

#[tokio::test]
async fn a_folder_that_was_replaced_or_became_a_file_goes_on_syncing() {
    let (gateway, folder) = project("echo cache >.gitignore; mkdir pkg; touch a pkg/b").await;
    let (mut editor, session) = editor(&gateway).await;
    editor.run(&session, "sh touch pkg/cache").await;
    sh(&folder, "rm -r pkg; echo file >pkg; cd ..; mv 'my app' old; cp -r old 'my app'");
    assert_eq!(editor.run(&session, "sh cat a pkg; touch c").await, "file\n");
    assert!(folder.join("c").exists());

    let elsewhere = gateway
        .client("sessions")
        .args(["apply", &session])
        .current_dir(gateway.path("outside"))
        .output()
        .unwrap();
    assert_has(String::from_utf8_lossy(&elsewhere.stderr), "has not been uploaded");
}
