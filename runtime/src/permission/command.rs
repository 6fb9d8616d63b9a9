//! Shell commands, read strictly for a rule that allows and loosely for one that restricts.

use serde::Deserialize;

const SHELLS: [&str; 4] = ["sh", "bash", "zsh", "dash"];
/// Outside quotes, these join, redirect or compute commands.
const SYNTAX: &str = ";&|<>(){}$`#\n\r";

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum Command {
    Line(String),
    Words(Vec<String>),
}

impl Default for Command {
    fn default() -> Self {
        Self::Line(String::new())
    }
}

impl Command {
    /// Its words, if it runs one program with arguments that can be read off.
    pub(super) fn simple(&self) -> Option<Vec<String>> {
        let words = match self {
            Self::Line(line) => Self::split(line)?,
            Self::Words(words) => match &words[..] {
                [shell, flags, line] if is_shell(shell) && matches!(&**flags, "-c" | "-lc") => {
                    Self::split(line)?
                }
                _ => words.clone(),
            },
        };
        let (first, arguments) = words.split_first()?;
        let has_script = arguments.iter().any(|word| word.starts_with('-') && word.contains('c'));
        let hides_another = first.contains('=') || (SHELLS.contains(&program(first)) && has_script);
        (!hides_another).then_some(words)
    }

    fn split(line: &str) -> Option<Vec<String>> {
        let line = line.trim_ascii();
        let (mut quote, mut characters) = (None, line.chars());
        while let Some(character) = characters.next() {
            match (quote, character) {
                (Some(open), _) if character == open => quote = None,
                (Some('\''), _) => {}
                (_, '\\') => _ = characters.next(),
                (None, '\'' | '"') => quote = Some(character),
                (None, _) if SYNTAX.contains(character) => return None,
                (Some(_), '$' | '`') => return None,
                _ => {}
            }
        }
        shell_words::split(line).ok()
    }

    /// Whether some part of it has these words in this order, however it quotes or wraps them.
    pub(super) fn mentions(&self, pattern: &[String]) -> bool {
        let text = match self {
            Self::Line(line) => line.replace("\\\n", ""),
            Self::Words(words) => words.join(" "),
        };
        let text = text.replace(['\'', '"', '\\'], "");
        text.split([';', '&', '|', '\n']).any(|part| {
            let mut words = part
                .split(|character: char| character.is_whitespace() || SYNTAX.contains(character));
            let mut wanted = pattern.iter().flat_map(|word| word.split_whitespace());
            wanted.all(|wanted| words.any(|word| word == wanted || program(word) == wanted))
        })
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Line(line) => line.len(),
            Self::Words(words) => words.iter().map(|word| size_of::<String>() + word.len()).sum(),
        }
    }
}

/// A program of that name in the workspace is not the shell.
fn is_shell(word: &str) -> bool {
    let name = ["/bin/", "/usr/bin/"].iter().find_map(|folder| word.strip_prefix(folder));
    SHELLS.contains(&name.unwrap_or(word))
}

fn program(word: &str) -> &str {
    word.rsplit_once('/').map_or(word, |(_, name)| name)
}
