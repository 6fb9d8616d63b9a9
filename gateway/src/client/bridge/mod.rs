//! One ACP connection that never drops, made of as many WebSockets as it takes.

mod ledger;
mod message;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures_util::stream::SplitStream;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, interval, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use ledger::Ledger;
pub(super) use message::parse;

use super::remote::{Failure, Remote, SILENCE, Socket};
use crate::terminal::inert_line;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// How long a gateway that has never answered is tried. It is more likely wrong than restarting.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);
/// An outage that lasts this long is mentioned.
const NOTICEABLE: Duration = Duration::from_secs(2);
/// How many of the gateway's messages go to the editor in one write, at most.
const BATCH: usize = 512;

/// The end of a bridge that its ACP client holds. Here that client is called the editor.
pub(super) struct Editor {
    /// One message each.
    pub(super) up: mpsc::Sender<String>,
    /// Whole lines.
    pub(super) down: mpsc::Receiver<String>,
}

pub(super) struct Bridge {
    remote: Remote,
    patience: Duration,
    up: mpsc::Receiver<String>,
    down: mpsc::Sender<String>,
    ledger: RefCell<Ledger>,
}

/// Why a socket is no longer used.
enum Ending {
    EditorLeft,
    Lost(Error),
}

impl Bridge {
    /// It gives up when it has had no working connection for `patience`.
    pub(super) fn new(remote: Remote, patience: Duration) -> (Self, Editor) {
        let ((to_bridge, up), (down, from_bridge)) = (mpsc::channel(16), mpsc::channel(2));
        (
            Self { remote, patience, up, down, ledger: RefCell::default() },
            Editor { up: to_bridge, down: from_bridge },
        )
    }

    /// Runs until the editor leaves. If it gives up instead, it first answers every open request.
    pub(super) async fn run(mut self) -> Result<()> {
        // An editor shows the answer to its first request, where it may hide what is on stderr.
        let Some(first) = self.up.recv().await else { return Ok(()) };
        self.ledger.get_mut().on_editor(first);
        let outcome = self.keep_connected().await;
        if let Err(error) = &outcome {
            self.ledger.get_mut().give_up(&format!("{error:#}"));
        }
        deliver(&self.ledger, &self.down).await;
        outcome
    }

    async fn keep_connected(&mut self) -> Result<()> {
        let (mut has_worked, mut since, mut pause, mut is_mentioned) =
            (false, Instant::now(), FIRST_PAUSE, false);
        loop {
            let error = match self.remote.dial().await {
                Ok(socket) => {
                    if std::mem::take(&mut is_mentioned) {
                        eprintln!("acpgate: connected again");
                    }
                    self.ledger.get_mut().on_connect();
                    let Ending::Lost(error) = self.carry(socket).await else { return Ok(()) };
                    if self.ledger.get_mut().is_attached() {
                        (since, pause) = (Instant::now(), FIRST_PAUSE);
                    }
                    self.ledger.get_mut().on_drop();
                    has_worked = true;
                    error
                }
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Refused(error) | Failure::Expired(error)) if !has_worked => {
                    return Err(error);
                }
                Err(failure) => failure.into_error(),
            };
            if since.elapsed() > if has_worked { self.patience } else { FIRST_PATIENCE } {
                return Err(error);
            } else if has_worked && self.up.is_closed() {
                return Ok(());
            } else if has_worked
                && since.elapsed() > NOTICEABLE
                && !std::mem::replace(&mut is_mentioned, true)
            {
                eprintln!("acpgate: {}; trying again", inert_line(&format!("{error:#}")));
            }
            // After a restart, a gateway's clients should not all come back at once.
            timeout(pause.mul_f32(rand::random_range(0.5..1.0)), self.serve_alone()).await.ok();
            pause = MAX_PAUSE.min(2 * pause);
        }
    }

    /// Listens to the editor while there is no socket, so that it can take back what has not gone.
    async fn serve_alone(&mut self) {
        while deliver(&self.ledger, &self.down).await
            && self.ledger.get_mut().has_room()
            && let Some(line) = self.up.recv().await
        {
            self.ledger.get_mut().on_editor(line);
        }
        std::future::pending().await
    }

    /// The two directions are independent, so an editor that is slow to read can still cancel.
    async fn carry(&mut self, socket: Socket) -> Ending {
        let (mut sink, stream) = socket.split();
        let (ledger, has_due, up) = (&self.ledger, Notify::new(), &mut self.up);
        let upward = async {
            let mut ping = interval(SILENCE / 4);
            loop {
                let due = ledger.borrow_mut().take_for_gateway();
                sink.send_all(&mut futures_util::stream::iter(due).map(Message::text).map(Ok))
                    .await?;
                tokio::select! {
                    line = up.recv() => match line {
                        Some(line) => ledger.borrow_mut().on_editor(line),
                        None => return Ok::<_, Error>(()),
                    },
                    () = has_due.notified() => {}
                    _ = ping.tick() => {
                        ledger.borrow_mut().on_tick();
                        sink.send(Message::Ping(Default::default())).await?;
                    }
                }
            }
        };
        tokio::select! {
            biased;
            ending = downward(stream, ledger, &self.down, &has_due) => ending,
            sent = upward => sent.map_or_else(Ending::Lost, |()| Ending::EditorLeft),
        }
    }
}

async fn downward(
    stream: SplitStream<Socket>,
    ledger: &RefCell<Ledger>,
    down: &mpsc::Sender<String>,
    has_due: &Notify,
) -> Ending {
    let mut batches = stream.ready_chunks(BATCH);
    while deliver(ledger, down).await {
        let Some(batch) = batches.next().await else {
            return Ending::Lost(anyhow!("the connection was closed"));
        };
        let mut ledger = ledger.borrow_mut();
        let taken = batch.into_iter().try_for_each(|message| match message? {
            Message::Text(text) => {
                ledger.on_gateway(&text);
                Ok(())
            }
            Message::Close(frame) => {
                if frame.as_ref().is_some_and(|frame| frame.code == CloseCode::Size) {
                    ledger.on_too_large();
                }
                Err(anyhow!(
                    "the gateway closed the connection: {}",
                    frame.map(|frame| frame.reason).unwrap_or_default()
                ))
            }
            _ => Ok(()),
        });
        if let Err(error) = taken {
            return Ending::Lost(error);
        } else if ledger.has_for_gateway() {
            has_due.notify_one();
        }
    }
    Ending::EditorLeft
}

/// Returns whether the editor still listens. Cancel-safe.
async fn deliver(ledger: &RefCell<Ledger>, down: &mpsc::Sender<String>) -> bool {
    let Ok(room) = down.reserve().await else { return false };
    if let Some(lines) = ledger.borrow_mut().take_for_editor() {
        room.send(lines);
    }
    true
}
