//! The end of a stream of text.

use std::collections::VecDeque;

use crate::{Error, Reason};

/// How much of an agent's text an error quotes.
const QUOTE: usize = 2048;

/// Keeps the last `SIZE` bytes.
#[derive(Debug, Default)]
pub(crate) struct Tail<const SIZE: usize = QUOTE>(VecDeque<u8>);

impl<const SIZE: usize> Tail<SIZE> {
    pub(crate) fn push(&mut self, text: &[u8]) {
        self.0.extend(&text[text.len().saturating_sub(SIZE)..]);
        self.0.drain(..self.0.len().saturating_sub(SIZE));
    }

    pub(crate) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0).into()
    }

    /// Adds this, an agent's stderr, to an error about that agent's end.
    pub(crate) fn explain(&mut self, mut error: Error) -> Error {
        use Reason::*;
        let stderr = self.take();
        if let text @ [_, ..] = stderr[stderr.len().saturating_sub(QUOTE)..].trim_ascii()
            && let AgentStartFailed | AgentExited | AgentOutOfMemory | AgentUnresponsive =
                error.reason
        {
            let text = String::from_utf8_lossy(text);
            error.message = format!("{}. Its stderr ended with: {text}", error.message);
        }
        error
    }
}

/// As much of an agent's text as an error quotes.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(QUOTE).collect()
}
