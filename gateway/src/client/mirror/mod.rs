//! `connect --dir`: stands between an editor and its bridge, and syncs a folder around each turn.

mod paths;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use acpgate_runtime::WORKSPACE;
use agent_client_protocol::Error;
use anyhow::Result;
use serde_json::json;
use tokio::sync::mpsc;

use paths::Mapping;

use super::bridge::{Editor, parse};
use super::folder::{Folder, Way};
use super::rest::Rest;

pub(super) struct Mirror {
    folder: Folder,
    inward: Mapping,
    outward: Mapping,
    /// The sessions of the open prompts, by their ids as JSON.
    prompts: RefCell<HashMap<String, String>>,
}

impl Mirror {
    pub(super) fn new(path: &Path, rest: Rest) -> Result<Self> {
        let (folder, workspace) = (Folder::open(path, rest)?, Path::new(WORKSPACE));
        // An editor knows the folder by the name that it was given, even if that is a link's.
        let here: PathBuf =
            if path.is_absolute() { path.components().collect() } else { path.canonicalize()? };
        Ok(Self {
            folder,
            inward: Mapping::new(&here, workspace)?,
            outward: Mapping::new(workspace, &here)?,
            prompts: RefCell::default(),
        })
    }

    /// Returns the end for the editor, and the work, which ends when the bridge has.
    pub(super) fn before(self, bridge: Editor) -> (Editor, impl Future<Output = ()>) {
        let ((up, from_editor), (to_editor, down)) = (mpsc::channel(16), mpsc::channel(2));
        let work = async move {
            let upward = async {
                self.upward(from_editor, bridge.up, &to_editor).await;
                std::future::pending().await
            };
            tokio::select! {
                () = upward => {}
                _ = self.downward(bridge.down, &to_editor) => {}
            }
        };
        (Editor { up, down }, work)
    }

    async fn upward(
        &self,
        mut editor: mpsc::Receiver<String>,
        bridge: mpsc::Sender<String>,
        back: &mpsc::Sender<String>,
    ) -> Option<()> {
        loop {
            let mut line = editor.recv().await?;
            let mut message = parse(&line);
            if let Some(session) = message["params"]["sessionId"]
                .as_str()
                .filter(|_| message["method"] == "session/prompt")
            {
                match self.sync(session, Way::Both).await {
                    Ok(notices) => back.send(notices).await.ok()?,
                    // The agent would work on old files.
                    Err(error) => {
                        let error = Error::new(-32603, format!("acpgate: {error:#}"));
                        back.send(format!(
                            "{}\n",
                            json!({ "jsonrpc": "2.0", "id": message["id"], "error": error })
                        ))
                        .await
                        .ok()?;
                        continue;
                    }
                }
                self.prompts.borrow_mut().insert(message["id"].to_string(), session.into());
                if self.inward.apply(&mut message) {
                    line = message.to_string();
                }
            }
            bridge.send(line).await.ok()?;
        }
    }

    async fn downward(
        &self,
        mut bridge: mpsc::Receiver<String>,
        editor: &mpsc::Sender<String>,
    ) -> Option<()> {
        loop {
            let mut passed = String::new();
            for line in bridge.recv().await?.lines() {
                let mut message = parse(line);
                let is_response = message["method"].is_null();
                let ended = is_response
                    .then(|| self.prompts.borrow_mut().remove(&message["id"].to_string()))
                    .flatten();
                if let Some(session) =
                    ended.filter(|_| message["error"]["data"]["reason"] != "connection_lost")
                {
                    editor.send(std::mem::take(&mut passed)).await.ok()?;
                    let failed = |error| {
                        notice(&session, &format!("{error:#}. The next prompt tries again"))
                    };
                    passed = self.sync(&session, Way::Down).await.unwrap_or_else(failed);
                }
                match !is_response && self.outward.apply(&mut message) {
                    true => passed.extend([&message.to_string(), "\n"]),
                    false => passed.extend([line, "\n"]),
                }
            }
            editor.send(passed).await.ok()?;
        }
    }

    /// Returns the lines that tell the editor what was left out.
    async fn sync(&self, session: &str, way: Way) -> Result<String> {
        let report = self.folder.sync(session, way).await?;
        Ok(report.remarks.iter().map(|remark| notice(session, remark)).collect())
    }
}

/// It goes as the agent's words, which every editor shows. A file's name stays text in the code span.
fn notice(session: &str, text: &str) -> String {
    let content = json!({ "type": "text", "text": format!("\n\n`acpgate: {}`\n\n", text.replace(['`', '\n'], "'")) });
    let params = json!({ "sessionId": session, "update": { "sessionUpdate": "agent_message_chunk", "content": content } });
    format!("{}\n", json!({ "jsonrpc": "2.0", "method": "session/update", "params": params }))
}
