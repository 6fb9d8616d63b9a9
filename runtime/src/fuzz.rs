//! What must hold of any input to the two parsers that face clients and sandboxes. `scripts/fuzz`
//! searches for inputs that break it, and a seeded test tries mutations of a few.

use futures_util::FutureExt;
use serde_json::{Value, json};

use crate::acp::Frame;
use crate::acp::extension::Tag;
use crate::link::Link;
use crate::link::wire::{Down, Up};
use crate::settings::Limits;
use crate::{Budget, SessionId};

/// Splicing and tagging give one line, which a full parse reads as the message with just those changes.
pub fn splicer(bytes: &[u8]) {
    let Ok(frame) = Frame::parse(bytes) else { return };
    let session = SessionId([7; 16]);
    let spliced = frame.splice(Some("7"), Some(&json!(session).to_string()));
    let mut tagged = Vec::new();
    Tag::default().attach(&spliced, session, &mut tagged);
    for line in [&spliced, &tagged] {
        assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
        assert_eq!(Frame::parse(line).map(|again| again.kind()).ok(), Some(frame.kind()));
    }

    // A tree cannot hold every text: a number may be too large for it, or its nesting too deep.
    let Ok(mut expected) = serde_json::from_slice::<Value>(bytes) else { return };
    for (pointer, value) in [("/id", json!(7)), ("/params/sessionId", json!(session))] {
        expected.pointer_mut(pointer).into_iter().for_each(|place| *place = value.clone());
    }
    assert_eq!(serde_json::from_slice::<Value>(&spliced).ok(), Some(expected));
}

/// A link takes any bytes without a panic, and each frame that it reads survives being written again.
pub fn link(bytes: &[u8]) {
    let stream = tokio::io::join(std::io::Cursor::new(bytes.to_vec()), tokio::io::sink());
    let mut link = Link::new(stream, 1024, Budget::new(&Limits::default()));
    while let Some(Ok(())) = link.receive().now_or_never() {
        while let Some(frame) = link.next_frame() {
            let (Ok(frame), mut again) = (frame, Vec::new()) else { continue };
            frame.encode(&mut again);
            assert_eq!(Up::decode(&again), Some(frame));
        }
        link.acknowledge();
        assert!(link.offset() <= bytes.len() as u64);
    }
    if let Some(frame) = Down::decode(bytes) {
        let mut again = Vec::new();
        frame.encode(&mut again);
        assert_eq!(Down::decode(&again), Some(frame));
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn mutations_of_good_input_break_neither_parser() {
        let message = br#"{"jsonrpc":"2.0","id":"a","method":"_m","params":{"_meta":{"id":[1]}, "sessionId":"s\n"}}"#;
        let mut frames = Vec::new();
        [Up::Stdout(b"one\n"), Up::Took(3), Up::Failed("why"), Up::Exited(9)]
            .iter()
            .for_each(|frame| frame.encode(&mut frames));
        let mut rng = StdRng::seed_from_u64(1);
        for (check, good) in [(splicer as fn(&[u8]), &message[..]), (link, &frames)] {
            for _ in 0..5000 {
                let mut bytes = good.to_vec();
                let (from, to) = (rng.random_range(0..good.len()), rng.random_range(0..good.len()));
                let piece = &good[from..good.len().min(from + rng.random_range(0..16))];
                bytes
                    .splice(to..good.len().min(to + rng.random_range(0..4)), piece.iter().copied());
                check(&bytes);
            }
        }
    }
}
