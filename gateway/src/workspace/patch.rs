//! One file's part of a patch, as `git diff --binary` writes it and `git apply` reads it.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY;
use flate2::Compression;
use flate2::bufread::ZlibEncoder;
use similar::{Algorithm, DiffOp, DiffTag};

use super::blob::Blob;

/// A larger file is not held in memory, and so is written as a binary one.
const MAX_TEXT: u64 = 8 * 1024 * 1024;
const CONTEXT: usize = 3;
/// After this, the rest of one file's patch is right but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(2);
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// Writes nothing if they are the same.
pub(super) fn write(
    out: &mut impl Write,
    path: &Path,
    old: Option<Blob>,
    new: Option<Blob>,
) -> Result<()> {
    if old.zip(new).is_some_and(|(old, new)| (old.mode == Blob::LINK) != (new.mode == Blob::LINK)) {
        return write(out, path, old, None).and_then(|()| write(out, path, None, new));
    }
    let [old_id, new_id] = [id(old)?, id(new)?];
    let modes = match (old.map(|old| old.mode), new.map(|new| new.mode)) {
        (None, Some(new)) => format!("new file mode {new:o}\n"),
        (Some(old), None) => format!("deleted file mode {old:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ if old_id == new_id => return Ok(()),
        _ => String::new(),
    };
    let [old_name, new_name] = ["a/", "b/"].map(|side| quoted(side, path));
    write!(out, "diff --git {old_name} {new_name}\n{modes}")?;
    if old_id == new_id {
        return Ok(());
    }
    let same_mode = old.filter(|_| modes.is_empty()).map(|old| format!(" {:o}", old.mode));
    writeln!(out, "index {old_id}..{new_id}{}", same_mode.unwrap_or_default())?;

    let [before, after] = [old, new].map(|blob| blob.unwrap_or(Blob::of_bytes(&[], 0)));
    let Some((before, after)) = text(before)?.zip(text(after)?) else {
        writeln!(out, "GIT binary patch")?;
        return [after, before].into_iter().try_for_each(|blob| write_literal(out, blob));
    };
    if before != after {
        for (sign, name, blob) in [("---", old_name, old), ("+++", new_name, new)] {
            let name = if blob.is_some() { &name } else { "/dev/null" };
            writeln!(out, "{sign} {name}{}", if name.contains(' ') { "\t" } else { "" })?;
        }
        write_hunks(out, &before, &after)?;
    }
    Ok(())
}

fn id(blob: Option<Blob>) -> io::Result<String> {
    blob.map_or_else(
        || Ok("0".repeat(40)),
        |blob| blob.hash(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {}\0", blob.size)),
    )
}

/// Anything but UTF-8 counts as binary, so a whole patch is always text.
fn text(mut blob: Blob) -> io::Result<Option<String>> {
    if blob.size > MAX_TEXT {
        return Ok(None);
    }
    let mut bytes = vec![0; blob.size as usize];
    blob.read_exact(&mut bytes)?;
    Ok(String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))
}

fn quoted(side: &str, path: &Path) -> String {
    let is_plain = |c: char| !c.is_control() && !matches!(c, '"' | '\\');
    if let Some(name) = path.to_str().filter(|name| name.chars().all(is_plain)) {
        return format!("{side}{name}");
    }
    let escaped = path.as_os_str().as_bytes().iter().map(|&byte| {
        match byte.is_ascii() && is_plain(byte.into()) {
            true => char::from(byte).to_string(),
            false => format!("\\{byte:03o}"),
        }
    });
    format!("\"{side}{}\"", String::from_iter(escaped))
}

fn write_hunks(out: &mut impl Write, old: &str, new: &str) -> io::Result<()> {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let steps = similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        &old,
        &new,
        Some(Instant::now() + PATIENCE),
    );
    for hunk in similar::group_diff_ops(steps, CONTEXT) {
        let span = |side: fn(&DiffOp) -> std::ops::Range<usize>| {
            let lines: usize = hunk.iter().map(|step| side(step).len()).sum();
            let first = hunk.iter().map(side).find(|range| !range.is_empty());
            format!("{},{lines}", first.map_or(0, |range| range.start + 1))
        };
        writeln!(out, "@@ -{} +{} @@", span(DiffOp::old_range), span(DiffOp::new_range))?;
        for (tag, before, after) in hunk.iter().map(DiffOp::as_tag_tuple) {
            let lines = match tag {
                DiffTag::Equal => [(' ', &old[before]), (' ', &[])],
                _ => [
                    ('-', old.get(before).unwrap_or_default()),
                    ('+', new.get(after).unwrap_or_default()),
                ],
            };
            for (sign, line) in lines
                .into_iter()
                .flat_map(|(sign, lines)| lines.iter().map(move |line| (sign, line)))
            {
                let ending =
                    if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
                write!(out, "{sign}{line}{ending}")?;
            }
        }
    }
    Ok(())
}

/// Deflated, in lines of base 85 that each begin with a letter for their length.
fn write_literal(out: &mut impl Write, blob: Blob) -> Result<()> {
    writeln!(out, "literal {}", blob.size)?;
    let (mut deflated, mut bytes) =
        (BufReader::new(ZlibEncoder::new(BufReader::new(blob), Compression::fast())), Vec::new());
    while let length @ 1.. = deflated.by_ref().take(52).read_to_end(&mut bytes)? {
        out.write_all(&[BASE85[9 + length]])?;
        bytes.resize(length.next_multiple_of(4), 0);
        for word in bytes.as_chunks().0 {
            let word = u32::from_be_bytes(*word);
            out.write_all(
                &[4, 3, 2, 1, 0].map(|power| BASE85[(word / 85u32.pow(power) % 85) as usize]),
            )?;
        }
        out.write_all(b"\n")?;
        bytes.clear();
    }
    Ok(out.write_all(b"\n")?)
}
