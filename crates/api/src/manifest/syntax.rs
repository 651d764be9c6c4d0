//! Parses YAML, and names the mistakes that people make when they type or paste it.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use serde_json::Value;
use serde_saphyr::{
    UserMessageFormatter,
    granit_parser::{Event, Parser, ScalarStyle},
};

/// A mistake in the text of a YAML or JSON file. Lines and columns count from 1.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SyntaxError {
    #[error(
        "line {line}, column {column} has {}, which YAML takes for text: replace it with an ordinary space, or put \
         the text in quotes if it is meant",
        name_of_space(*.space)
    )]
    UnicodeSpace { line: usize, column: usize, space: char },
    #[error(
        "line {line} sets `{key}` a second time: remove one of the two. If another object begins there, put a line \
         with --- before it, or a dash if it is in a list"
    )]
    DuplicateKey { line: usize, key: String },
    #[error("line {line} is indented with a tab: indent it with spaces")]
    Tab { line: usize },
    #[error("line {line} has no space after its colon: add one")]
    NoSpaceAfterColon { line: usize },
    #[error("line {line} is a Markdown code fence: remove the lines that begin with ```")]
    CodeFence { line: usize },
    #[error("{}", .0.render_with_formatter(&UserMessageFormatter))]
    Other(Box<serde_saphyr::Error>),
}

/// The documents in `text`.
pub fn parse(text: &str) -> Result<Vec<Value>, SyntaxError> {
    let parsed = serde_saphyr::from_multiple(text);
    let error_line = parsed.as_ref().err().map(|error| error.location().map_or(0, |at| at.line() as usize));
    // Such a space may break the parse, or may silently become a part of a key or a value.
    if let Some(mistake) = find_unicode_space(text, error_line.unwrap_or(usize::MAX)) {
        return Err(mistake);
    }
    parsed.map_err(|error| explain(error, error_line.unwrap_or(0), text))
}

/// The first Unicode space up to `last_line` that stands where YAML needs an ordinary one.
///
/// One between two words, in quotes, in a block of text or in a comment is a part of that text.
fn find_unicode_space(text: &str, last_line: usize) -> Option<SyntaxError> {
    let is_unicode_space = |it: char| (it.is_whitespace() && !it.is_ascii()) || it == '\u{200b}';
    let is_edge = |neighbour: Option<char>, punctuation: &str| {
        neighbour.is_none_or(|it| it.is_ascii_whitespace() || punctuation.contains(it))
    };
    if !text.contains(is_unicode_space) {
        return None;
    }
    let literals = literal_ranges(text);
    let mut line_start = 0;
    for (content, line) in text.split_inclusive('\n').zip(1..).take(last_line) {
        for ((at, space), column) in content.char_indices().zip(1..).filter(|((_, it), _)| is_unicode_space(*it)) {
            let offset = line_start + at;
            let is_literal = literals.range(..=offset).next_back().is_some_and(|(_, &end)| offset < end);
            let before = content[..at].chars().next_back();
            let after = content[at + space.len_utf8()..].chars().next();
            if !is_literal && (is_edge(before, ":,-[{\"'") || is_edge(after, ":,#]}")) {
                return Some(SyntaxError::UnicodeSpace { line, column, space });
            }
        }
        line_start += content.len();
    }
    None
}

/// Where each comment, quoted text and block of text starts and ends, in bytes, as far as `text` parses.
fn literal_ranges(text: &str) -> BTreeMap<usize, usize> {
    let events = Parser::new_from_str(text).map_while(Result::ok);
    let literals = events.filter(|(event, _)| match event {
        Event::Scalar(_, style, ..) => *style != ScalarStyle::Plain,
        event => matches!(event, Event::Comment(..)),
    });
    literals.filter_map(|(_, span)| span.byte_range()).map(|range| (range.start, range.end)).collect()
}

fn explain(error: serde_saphyr::Error, line: usize, text: &str) -> SyntaxError {
    static NO_SPACE_AFTER_COLON: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^ *(- +)?[A-Za-z][\w./-]*:[^\s/][^:]*$").expect("the pattern is valid"));

    if let serde_saphyr::Error::DuplicateMappingKey { key: Some(key), .. } = error.without_snippet() {
        return SyntaxError::DuplicateKey { line, key: format!("{:.60}", key.escape_debug().to_string()) };
    }
    let content = |line: usize| line.checked_sub(1).and_then(|index| text.lines().nth(index)).unwrap_or_default();
    if content(line).starts_with("```") {
        return SyntaxError::CodeFence { line };
    }
    if content(line).trim_start_matches(' ').starts_with('\t') && !text.trim_start().starts_with('{') {
        return SyntaxError::Tab { line };
    }
    // In a map's first entry, the parser notices this only on the next line.
    match [line, line.saturating_sub(1)].into_iter().find(|&line| NO_SPACE_AFTER_COLON.is_match(content(line))) {
        Some(line) => SyntaxError::NoSpaceAfterColon { line },
        None => SyntaxError::Other(error.into()),
    }
}

fn name_of_space(space: char) -> String {
    let name = match space {
        '\u{a0}' | '\u{2007}' | '\u{202f}' => "a no-break space",
        '\u{200b}' => "a zero-width space",
        '\u{3000}' => "a full-width space",
        _ => "an unusual space",
    };
    format!("{name} (U+{:04X})", u32::from(space))
}
