//! Text from agents and servers, made safe for a terminal.

use std::fmt::Write;

/// `text` with each character that a terminal would obey spelt out, except newlines and tabs.
pub(crate) fn inert(text: &str) -> String {
    escape(&text.replace("\r\n", "\n"), |character| !matches!(character, '\n' | '\t'))
}

/// The same, on one line, so that it cannot pass for what comes after it.
pub(crate) fn inert_line(text: &str) -> String {
    escape(text, |_| true)
}

/// JSON on one line. The escapes are JSON's own, so it reads back the same.
pub(crate) fn inert_json(value: &serde_json::Value) -> String {
    inert_line(&value.to_string())
}

/// A line for each row, with its cells under each other.
pub(crate) fn columns<const N: usize>(rows: Vec<[String; N]>) -> Vec<String> {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| {
            String::from_iter(row.iter().zip(widths).map(|(cell, width)| {
                format!("{cell}{}  ", " ".repeat(width - cell.chars().count()))
            }))
        };
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}

fn escape(text: &str, may_escape: impl Fn(char) -> bool) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        // The second kind reorders what is shown.
        let is_active = character.is_control()
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_active && may_escape(character) {
            write!(out, "\\u{:04x}", u32::from(character)).expect("a string takes any write");
        } else {
            out.push(character);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_survives_and_json_keeps_its_meaning() {
        let text = "é\x1b[2J\u{9b}\x07\x7f\r\u{202e}\ta\r\n";
        assert_eq!(inert(text), "é\\u001b[2J\\u009b\\u0007\\u007f\\u000d\\u202e\ta\n");
        assert!(!inert_line(text).contains(char::is_control));

        let json = inert_json(&text.into());
        assert!(!json.contains(char::is_control));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
