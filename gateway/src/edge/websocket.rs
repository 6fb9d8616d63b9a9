//! ACP over WebSocket. Reading and writing are independent, so a client that is slow to read can
//! still cancel, and neither side keeps a buffer as large as its largest message.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use acpgate_runtime::{
    Budget, Connection, ConnectionId, Error, Frame, Invalid, Lanes, Reason, Share,
};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{StatusCode, header};
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error as SocketError, Message};

use super::respond::{Refusal, Response};
use super::streamable::CONNECTION_ID;
use super::{Edge, FLUSH_TIMEOUT, MESSAGE_TIMEOUT, Outcome};
use crate::auth::Principal;

const READ_BUFFER: usize = 4096;
/// After a message of this size the reader is made anew, to give its buffer back.
const LARGE: usize = 64 * 1024;
/// A client that has sent nothing through this many pings is gone.
const MISSED_PINGS: u32 = 4;

/// Why the gateway closes a socket.
type Goodbye = (CloseCode, &'static str);

/// A handshake that is valid, and has yet to be answered.
pub(super) struct Upgrade {
    connection: Connection,
    accept_key: String,
    principal: Principal,
}

pub(super) fn accept(
    edge: &Edge,
    http: &ServerSession,
    principal: Principal,
    agent: &str,
) -> Result<Outcome, Refusal> {
    let key = http.get_header_bytes(header::SEC_WEBSOCKET_KEY);
    let is_websocket = http.get_header_bytes(header::UPGRADE).eq_ignore_ascii_case(b"websocket");
    if !is_websocket
        || key.is_empty()
        || http.get_header_bytes(header::SEC_WEBSOCKET_VERSION) != b"13"
    {
        return Err(Reason::InvalidRequest
            .because("the only upgrade is to WebSocket version 13")
            .into());
    }
    let connection = edge.runtime.connect(principal.caller.clone(), agent)?;
    Ok(Outcome::WebSocket(Box::new(Upgrade {
        connection,
        accept_key: derive_accept_key(key),
        principal,
    })))
}

impl Upgrade {
    /// Moves the socket to a task of its own, which leaves the HTTP request's memory behind.
    pub(super) async fn take_over(
        self: Box<Self>,
        edge: &Arc<Edge>,
        mut http: ServerSession,
    ) -> pingora::Result<()> {
        let head = Response::empty(StatusCode::SWITCHING_PROTOCOLS)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_ACCEPT, &self.accept_key)
            .header(CONNECTION_ID, ConnectionId::random());
        http.write_response_header(head.head()?).await?;
        if let ServerSession::H1(http) = http {
            edge.streams.spawn(self.serve(edge.clone(), http.into_inner()));
        }
        Ok(())
    }

    async fn serve(self: Box<Self>, edge: Arc<Edge>, socket: Stream) {
        let (mut reading, mut writing) = tokio::io::split(socket);
        let (pings, pongs) = watch::channel(Bytes::new());
        let goodbye = {
            let mut writer = pin!(write(&edge, &self.connection, &mut writing, pongs));
            let goodbye = tokio::select! {
                biased;
                goodbye = read(&edge, &self.connection, &mut reading, &pings) => goodbye,
                written = &mut writer => Err(written.is_ok()),
                why = self.principal.ended() => Ok((CloseCode::Policy, why)),
                () = edge.stopping.cancelled() => Ok((CloseCode::Away, "the gateway is shutting down")),
            };
            self.connection.close();
            match goodbye {
                Ok(goodbye) => {
                    matches!(timeout(FLUSH_TIMEOUT, writer).await, Ok(Ok(()))).then_some(goodbye)
                }
                Err(can_write) => {
                    can_write.then_some((CloseCode::Again, "connect again and load the session"))
                }
            }
        };
        let Some((code, reason)) = goodbye else { return };

        let mut close = Vec::new();
        encode(
            OpCode::Control(Control::Close),
            &[&u16::from(code).to_be_bytes(), reason.as_bytes()].concat(),
            &mut close,
        );
        let farewell = async {
            writing.write_all(&close).await?;
            writing.shutdown().await?;
            // Closing over unread input would reset the connection, and lose what was just written.
            while reading.read_buf(&mut Vec::with_capacity(LARGE)).await? > 0 {}
            io::Result::Ok(())
        };
        Box::pin(timeout(FLUSH_TIMEOUT, farewell)).await.ok();
    }
}

/// Passes the client's messages on. Returns how to close, or `Err(false)` if the client is gone.
async fn read(
    edge: &Edge,
    connection: &Connection,
    socket: &mut ReadHalf<Stream>,
    pings: &watch::Sender<Bytes>,
) -> Result<Goodbye, bool> {
    let (limits, budget) =
        (edge.runtime.limits(), edge.runtime.budget(connection.caller().owner()));
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER)
        .max_message_size(Some(limits.max_read()))
        .max_frame_size(Some(limits.max_read()));
    let refuse = async |error: Error, goodbye| {
        connection.receive(Err(Invalid { id: "null".into(), error })).await;
        Ok(goodbye)
    };
    loop {
        let meter = Meter::new(socket, &budget);
        // What tungstenite would write, the writer writes.
        let mut messages = WebSocketStream::from_raw_socket(
            tokio::io::join(meter, tokio::io::sink()),
            Role::Server,
            Some(config),
        )
        .await;
        let mut is_bloated = false;
        while !is_bloated || messages.get_ref().reader().unparsed > 0 {
            let before = messages.get_ref().reader().unparsed;
            let message = match timeout(MISSED_PINGS * edge.keepalive(), messages.next()).await {
                Ok(Some(Ok(message))) => message,
                Ok(Some(Err(SocketError::Capacity(_)))) => {
                    return refuse(
                        limits.message_too_large(),
                        (CloseCode::Size, "message_too_large"),
                    )
                    .await;
                }
                Ok(Some(Err(SocketError::Io(error)))) => match error.downcast() {
                    Ok(error) => {
                        return refuse(error, (CloseCode::Again, "the message was refused")).await;
                    }
                    Err(_) => return Err(false),
                },
                Ok(Some(Err(_))) => return Ok((CloseCode::Protocol, "that is not WebSocket")),
                Err(_) if messages.get_ref().reader().unparsed > before => continue,
                Ok(None) | Err(_) => return Err(false),
            };
            is_bloated |= message.len() >= LARGE;
            let _share = messages.get_mut().reader_mut().settle(&message);
            match message {
                Message::Text(text) => {
                    Box::pin(connection.receive(Frame::parse(text.as_bytes()))).await
                }
                Message::Ping(payload) => drop(pings.send(payload)),
                Message::Close(_) => return Ok((CloseCode::Normal, "")),
                // ACP's transport has binary messages ignored.
                Message::Binary(_) | Message::Pong(_) | Message::Frame(_) => {}
            }
        }
    }
}

/// Sends the connection's messages, many to a write, until it is closed.
async fn write(
    edge: &Edge,
    connection: &Connection,
    socket: &mut WriteHalf<Stream>,
    mut pongs: watch::Receiver<Bytes>,
) -> io::Result<()> {
    let mut ping = pin!(sleep(edge.keepalive()));
    loop {
        let (mut frames, mut _share) = (Vec::new(), Share::default());
        tokio::select! {
            biased;
            () = &mut ping => {
                encode(OpCode::Control(Control::Ping), &[], &mut frames);
                ping.as_mut().reset(Instant::now() + edge.keepalive());
            }
            Ok(()) = pongs.changed() => encode(OpCode::Control(Control::Pong), &pongs.borrow_and_update(), &mut frames),
            taken = connection.next(Lanes::All, |message, _| encode(OpCode::Data(Data::Text), message, &mut frames)) => {
                let Some(share) = taken else { return Ok(()) };
                _share = share;
            }
        }
        socket.write_all(&frames).await?;
        socket.flush().await?;
    }
}

fn encode(opcode: OpCode, payload: &[u8], out: &mut Vec<u8>) {
    let header = FrameHeader { opcode, ..FrameHeader::default() };
    header.format(payload.len() as u64, out).expect("a vector takes any write");
    out.extend_from_slice(payload);
}

/// Counts what tungstenite reads, since it gathers a message out of the budget's sight.
struct Meter<'a> {
    socket: &'a mut ReadHalf<Stream>,
    budget: &'a Budget,
    /// At least as many bytes as were read and have not come out as a message.
    unparsed: usize,
    /// The size, the share and the start of the message that is arriving.
    arriving: Option<(usize, Share, Instant)>,
}

impl<'a> Meter<'a> {
    fn new(socket: &'a mut ReadHalf<Stream>, budget: &'a Budget) -> Self {
        Self { socket, budget, unparsed: 0, arriving: None }
    }

    /// Accounts for a message that has come out, and returns its share of the budget.
    fn settle(&mut self, message: &Message) -> Option<Share> {
        let header = FrameHeader { mask: Some([0; 4]), ..FrameHeader::default() };
        let size = header.len(message.len() as u64) + message.len();
        self.unparsed = self.unparsed.saturating_sub(size);
        // A ping may come between the fragments of a message, which goes on arriving.
        let is_data = message.is_text() || message.is_binary();
        self.arriving
            .take_if(|(arrived, ..)| {
                *arrived = arrived.saturating_sub(size);
                is_data || *arrived == 0
            })
            .map(|(_, share, _)| share)
    }
}

impl AsyncRead for Meter<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (this, before) = (&mut *self, buffer.filled().len());
        ready!(Pin::new(&mut this.socket).poll_read(cx, buffer))?;
        let count = buffer.filled().len() - before;
        this.unparsed += count;

        let (size, share, start) =
            this.arriving.get_or_insert_with(|| (0, Share::default(), Instant::now()));
        *size += count;
        if *size >= LARGE && start.elapsed() > MESSAGE_TIMEOUT {
            return Poll::Ready(Err(io::Error::other(
                Reason::InvalidRequest.because("the message took too long"),
            )));
        }
        Poll::Ready(this.budget.grow(share, *size).map_err(io::Error::other))
    }
}
