//! Passing a request on to the node that has its session or its connection. That node checks it as if it
//! had come there first, and never passes it on again.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use acpgate_runtime::{Error, NodeId, NodeStream, Route};
use http::{HeaderName, Version, header};
use pingora::apps::ServerApp;
use pingora::protocols::http::ServerSession;
use pingora::protocols::l4::stream::Stream;
use pingora::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;

use super::respond::cut_short;
use super::streamable::CONNECTION_ID;
use super::{Edge, Outcome, head, proxy};
use crate::auth::Principal;

/// A client that sets it gains nothing: its request is only served where it is.
pub(super) const PASSED_ON: HeaderName = HeaderName::from_static("acpgate-passed-on");

pub(super) struct Hop(NodeId, Box<NodeStream>);

impl Edge {
    /// Unset if the request is for this node. With no `session`, it goes by its connection, if it has one.
    pub(super) async fn hop_for(
        &self,
        http: &ServerSession,
        principal: &Principal,
        session: Option<&str>,
    ) -> Result<Option<Outcome>, Error> {
        let node = http
            .get_header(CONNECTION_ID)
            .and_then(|id| id.to_str().ok()?.split_once('.')?.1.parse().ok());
        let route = match (session, node) {
            _ if http.get_header(PASSED_ON).is_some() => Route::Here,
            (Some(session), _) => self.runtime.route_to_session(&principal.caller, session).await?,
            (None, Some(node)) => self.runtime.route_to_node(node).await?,
            (None, None) => Route::Here,
        };
        Ok(if let Route::There(node, stream) = route {
            Some(Outcome::Hop(Hop(node, stream)))
        } else {
            None
        })
    }

    pub(super) async fn serve_nodes(self: Arc<Self>, mut streams: mpsc::Receiver<NodeStream>) {
        while let Some(stream) = streams.recv().await {
            let edge = self.clone();
            tokio::spawn(async move {
                edge.process_new(Box::new(for_pingora(stream)), &edge.listening.subscribe()).await
            });
        }
    }
}

impl Hop {
    pub(super) async fn serve(self, edge: &Edge, http: &mut ServerSession) -> pingora::Result<()> {
        let (Self(node, stream), mut request) = (self, http.req_header().clone());
        let target = request.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned();
        request.insert_header(header::HOST, head::host(http.req_header()).unwrap_or_default())?;
        request.insert_header(PASSED_ON, "1")?;
        request.set_raw_path(target.as_bytes())?;
        request.set_version(Version::HTTP_11);
        tokio::select! {
            served = proxy::exchange(http, request, for_pingora(*stream), |_| Ok(()), || ()) => served,
            () = edge.runtime.until_gone(node) => Err(cut_short()),
        }
    }
}

fn for_pingora(stream: NodeStream) -> Stream {
    VirtualSocketStream::new(Box::new(Socket(stream))).into()
}

#[derive(Debug)]
struct Socket(NodeStream);

impl VirtualSocket for Socket {
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncRead for Socket {
    /// Pingora drops a stream without closing its TLS, and HTTP says for itself whether a body is whole.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map(|read| {
            read.or_else(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) }
            })
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
