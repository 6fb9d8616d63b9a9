//! One call on the model route: its body is inspected whole, and its answer is metered.

use std::sync::Arc;
use std::time::Instant;

use acpgate_runtime::settings::Limits;
use acpgate_runtime::{Budget, Error, ModelCall, Occupancy, Reason, Share, Tokens};
use bytes::{Bytes, BytesMut};
use http::header;
use pingora::http::ResponseHeader;

use super::ModelRoute;
use super::meter::Meter;
use crate::edge::MESSAGE_TIMEOUT;

pub(super) struct Inference {
    route: Arc<ModelRoute>,
    path: String,
    call: ModelCall,
    /// The body so far. None of it goes on until all of it has been inspected.
    body: BytesMut,
    budget: Budget,
    share: Share,
    began: Instant,
    /// Unset for a call that costs nothing.
    meter: Option<Meter>,
    /// The provider may be at work on it, or has been.
    pub(super) may_cost: bool,
}

impl Inference {
    pub(super) fn begin(
        route: Arc<ModelRoute>,
        origin: &Arc<Occupancy>,
        path: &str,
        own_key: bool,
    ) -> Result<Self, Error> {
        let mut meter = Meter::default();
        meter.tokens = Tokens { own_key, ..Tokens::default() };
        Ok(Self {
            path: path.into(),
            call: origin.begin_model_call()?,
            body: BytesMut::new(),
            budget: origin.account()?.budget.clone(),
            share: Share::default(),
            began: Instant::now(),
            meter: (!route.is_free(path)).then_some(meter),
            may_cost: false,
            route,
        })
    }

    /// Takes a piece of the body. Returns all of it at its end, if it may go on.
    pub(super) fn gather(
        &mut self,
        piece: Option<Bytes>,
        is_last: bool,
        limits: &Limits,
    ) -> Result<Bytes, Error> {
        self.body.extend_from_slice(&piece.unwrap_or_default());
        if self.body.len() > limits.max_message() {
            return Err(limits.message_too_large());
        } else if self.began.elapsed() > MESSAGE_TIMEOUT {
            return Err(Reason::InvalidRequest.because("the request's body took too long"));
        }
        self.budget.grow(&mut self.share, self.body.len())?;
        if !is_last {
            return Ok(Bytes::new());
        }
        let model = self.route.check(&self.path, &self.body)?;
        if let Some(meter) = &mut self.meter {
            (meter.tokens.model, meter.request_bytes) = (model, self.body.len());
        }
        Ok(std::mem::take(&mut self.body).freeze())
    }

    pub(super) fn on_head(&mut self, response: &ResponseHeader) {
        (self.share, self.may_cost) = (Share::default(), response.status.is_success());
        if let Some(meter) = &mut self.meter {
            let kind = response.headers.get(header::CONTENT_TYPE);
            meter.is_stream =
                kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        }
    }

    pub(super) fn on_body(&mut self, piece: &[u8]) {
        if let Some(meter) = self.meter.as_mut().filter(|_| self.may_cost) {
            meter.push(&self.route.api.usage, piece);
        }
    }

    pub(super) fn report(&self, failure: Option<String>) {
        self.call.report(failure);
    }
}

/// However it ends, the gateway's stop included, it is counted.
impl Drop for Inference {
    fn drop(&mut self) {
        if let Some(meter) = self.meter.take().filter(|_| self.may_cost) {
            self.call.charge(meter.finish(&self.route.api.usage, self.began.elapsed()));
        }
    }
}
