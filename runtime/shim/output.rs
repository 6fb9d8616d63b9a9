//! The agent's output, cut into whole lines and kept until the gateway has stored it.

use crate::wire::{READ_SIZE, Up};

/// With this much unacknowledged, the agent's pipes are no longer read.
const WINDOW: usize = 512 * 1024;

#[derive(Default)]
pub(crate) struct Output {
    /// Encoded frames. The first byte has the offset `acknowledged`.
    kept: Vec<u8>,
    acknowledged: u64,
    /// How much of `kept` the current link has taken.
    sent: usize,
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    /// The current line passed the limit.
    dropping: bool,
}

impl Output {
    pub(crate) fn has_room(&self) -> bool {
        self.kept.len() < WINDOW
    }

    pub(crate) fn offset(&self) -> u64 {
        self.acknowledged
    }

    pub(crate) fn push(&mut self, frame: &Up) {
        frame.encode(&mut self.kept);
    }

    /// Takes one read from stdout. `max_line` is at least [`READ_SIZE`], so only a line that began
    /// in an earlier read can pass it.
    pub(crate) fn push_stdout(&mut self, mut bytes: &[u8], max_line: usize) {
        let first_end = bytes.iter().position(|&byte| byte == b'\n');
        if !self.dropping && self.partial.len() + first_end.unwrap_or(bytes.len()) > max_line {
            self.push(&Up::Oversize);
            self.partial = Vec::new();
            self.dropping = true;
        }
        if self.dropping {
            let Some(end) = first_end else { return };
            bytes = &bytes[end + 1..];
            self.dropping = false;
        }

        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let (lines, rest) = bytes.split_at(whole);
        if !lines.is_empty() && self.partial.is_empty() {
            self.push(&Up::Stdout(lines));
        } else if !lines.is_empty() {
            let mut joined = std::mem::take(&mut self.partial);
            joined.extend_from_slice(lines);
            self.push(&Up::Stdout(&joined));
        }
        self.partial.extend_from_slice(rest);
    }

    /// Ends a last line that had no newline.
    pub(crate) fn finish_stdout(&mut self) {
        if !self.partial.is_empty() {
            self.push_stdout(b"\n", usize::MAX);
        }
    }

    pub(crate) fn unsent(&self) -> &[u8] {
        &self.kept[self.sent..]
    }

    pub(crate) fn mark_sent(&mut self, count: usize) {
        self.sent += count;
    }

    pub(crate) fn acknowledge(&mut self, offset: u64) {
        let count = (offset.saturating_sub(self.acknowledged) as usize).min(self.kept.len());
        self.kept.drain(..count);
        self.acknowledged += count as u64;
        self.sent = self.sent.saturating_sub(count);
        if self.kept.capacity() > 4 * WINDOW {
            self.kept.shrink_to(READ_SIZE);
        }
    }

    /// Goes back to `offset`, for a new link.
    pub(crate) fn rewind(&mut self, offset: u64) {
        self.acknowledge(offset);
        self.sent = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(frames: &[Up]) -> Vec<u8> {
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.encode(&mut bytes));
        bytes
    }

    #[test]
    fn only_whole_lines_are_sent() {
        let mut output = Output::default();
        for piece in ["on", "e\ntwo\nthr", "ee"] {
            output.push_stdout(piece.as_bytes(), 100);
        }
        assert_eq!(output.unsent(), encoded(&[Up::Stdout(b"one\ntwo\n")]));
        output.mark_sent(output.unsent().len());
        output.finish_stdout();
        assert_eq!(output.unsent(), encoded(&[Up::Stdout(b"three\n")]));
    }

    #[test]
    fn a_line_past_the_limit_is_dropped_and_the_next_is_kept() {
        let mut output = Output::default();
        for piece in ["1234", "\n1234", "5", "678", "9\nok\n"] {
            output.push_stdout(piece.as_bytes(), 4);
        }
        let expected = [Up::Stdout(b"1234\n"), Up::Oversize, Up::Stdout(b"ok\n")];
        assert_eq!(output.unsent(), encoded(&expected));
    }

    #[test]
    fn a_rewind_sends_again_what_was_not_stored() {
        let mut output = Output::default();
        output.push_stdout(b"stored\n", 100);
        let stored = output.unsent().len();
        output.push_stdout(b"lost\n", 100);
        output.mark_sent(output.unsent().len());
        output.rewind(stored as u64);
        assert_eq!(output.unsent(), encoded(&[Up::Stdout(b"lost\n")]));
    }
}
