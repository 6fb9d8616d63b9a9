//! One request to a preview, on its own stream of the link.

use std::sync::Arc;

use acpgate_runtime::{Occupancy, Port};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::ServerSession;
use pingora::protocols::l4::stream::Stream;

use super::{Origin, headers};
use crate::auth::Principal;
use crate::edge::proxy;

pub(in crate::edge) struct Passage {
    pub(in crate::edge) principal: Principal,
    pub(in crate::edge) session: String,
    pub(super) origin: Origin,
    pub(super) number: u16,
    pub(super) request: RequestHeader,
    pub(super) port: Port,
    pub(super) sandbox: Arc<Occupancy>,
}

impl Passage {
    pub(in crate::edge) async fn serve(self, http: &mut ServerSession) -> pingora::Result<()> {
        let Self { origin, number, request, port: Port { stream, place: _place }, sandbox, .. } =
            self;
        let adjust = |head: &mut ResponseHeader| headers::outward(head, &origin, number);
        proxy::exchange(http, request, Stream::from(stream), adjust, || sandbox.note_activity())
            .await
    }
}
