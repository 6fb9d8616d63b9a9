//! A response whose body is written as it comes.

use acpgate_runtime::Result;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use pingora::protocols::http::ServerSession;

use super::cors::Cors;
use super::respond::{Response, cut_short};

pub(super) type Pieces = BoxStream<'static, Result<Bytes>>;

pub(super) struct Feed {
    pub(super) head: Response,
    pub(super) pieces: Pieces,
}

impl Feed {
    /// A body that fails is left unfinished, so that no client takes it for whole.
    pub(super) async fn serve(
        mut self,
        cors: &Cors,
        http: &mut ServerSession,
    ) -> pingora::Result<()> {
        http.set_read_timeout(None);
        cors.open(self.head).send_head(http).await?;
        loop {
            // Watching the client costs a system call, which a piece that is ready does not wait for.
            let piece = match self.pieces.next().now_or_never() {
                Some(piece) => piece,
                None => tokio::select! {
                    piece = self.pieces.next() => piece,
                    gone = http.read_body_or_idle(true) => return gone.and(Err(cut_short())),
                },
            };
            match piece {
                Some(Ok(piece)) if piece.is_empty() => {}
                Some(Ok(piece)) => http.write_response_body(piece, false).await?,
                Some(Err(error)) => {
                    tracing::info!(%error, "a response was cut short");
                    return Err(cut_short());
                }
                None => return Ok(()),
            }
        }
    }
}
