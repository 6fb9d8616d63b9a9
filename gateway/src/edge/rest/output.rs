//! What a handler can answer with.

use std::marker::PhantomData;

use http::{StatusCode, header};
use schemars::JsonSchema;
use serde::Serialize;

use super::openapi::Description;
use crate::auth::Principal;
use crate::edge::Outcome;
use crate::edge::feed::{Feed, Pieces};
use crate::edge::respond::Response;

pub(super) trait Output {
    fn describe(description: &mut Description);
    fn into_outcome(self, principal: &Principal) -> Outcome;
}

impl Output for () {
    fn describe(description: &mut Description) {
        description.response(StatusCode::NO_CONTENT);
    }

    fn into_outcome(self, _: &Principal) -> Outcome {
        Response::empty(StatusCode::NO_CONTENT).into()
    }
}

pub(super) struct Json<T, const STATUS: u16 = 200>(pub(super) T);

impl<T: Serialize + JsonSchema, const STATUS: u16> Output for Json<T, STATUS> {
    fn describe(description: &mut Description) {
        description.json_response::<T>(status(STATUS));
    }

    fn into_outcome(self, _: &Principal) -> Outcome {
        Response::json(status(STATUS), &self.0).into()
    }
}

fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).expect("the type names a status")
}

/// A list that is too short to need pages.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ListOf{T}")]
pub(super) struct List<T> {
    pub(super) items: Vec<T>,
}

pub(super) struct Text(pub(super) Vec<u8>);

impl Output for Text {
    fn describe(description: &mut Description) {
        description.raw_response("text/plain");
    }

    fn into_outcome(self, _: &Principal) -> Outcome {
        Response::text(self.0).into()
    }
}

/// The kind of a body that is streamed.
pub(super) trait Media {
    const TYPE: &str;
}

pub(super) struct Streamed<M>(Feed, PhantomData<M>);

impl<M: Media> Streamed<M> {
    pub(super) fn new(pieces: Pieces) -> Self {
        // An agent may have written it, so no browser may take it for a page of the gateway's.
        let head = Response::stream(M::TYPE)
            .header(header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'");
        Self(Feed { head, pieces }, PhantomData)
    }
}

impl<M: Media> Output for Streamed<M> {
    fn describe(description: &mut Description) {
        description.raw_response(M::TYPE);
    }

    fn into_outcome(self, principal: &Principal) -> Outcome {
        Outcome::Feed(self.0.into(), principal.clone())
    }
}

pub(super) enum Either<A, B> {
    First(A),
    Second(B),
}

impl<A: Output, B: Output> Output for Either<A, B> {
    fn describe(description: &mut Description) {
        A::describe(description);
        B::describe(description);
    }

    fn into_outcome(self, principal: &Principal) -> Outcome {
        match self {
            Self::First(first) => first.into_outcome(principal),
            Self::Second(second) => second.into_outcome(principal),
        }
    }
}
