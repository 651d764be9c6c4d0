//! The line of each field of a YAML document, and which values are empty. A parsed `Value` keeps neither.

use std::iter;

use serde_saphyr::granit_parser::{Event, Parser, Span};

use crate::Problem;

/// One node of a document, and the nodes below it.
#[derive(Debug, Default)]
pub struct Outline {
    /// Counted from 1, or 0 if unknown. For an entry of a map it is the line of the key.
    line: usize,
    last_line: usize,
    /// Whether nothing is written here. A `null` or a `~` is not empty.
    is_empty: bool,
    /// Each under what it adds to a field's path: `.key` or `[index]`.
    children: Vec<(String, Outline)>,
}

impl Outline {
    /// The outlines of those documents in `text` that are maps. The text must have parsed, which bounds its depth.
    pub fn of_maps(text: &str) -> Vec<Self> {
        let is_structure =
            |(event, _): &(Event<'_>, Span)| event.is_node() || matches!(event, Event::MappingEnd | Event::SequenceEnd);
        let mut events = Parser::new_from_str(text).map_while(Result::ok).filter(is_structure);
        let mut outlines = Vec::new();
        while let Some((event, span)) = events.next() {
            let outline = Self::read(text, &event, span, &mut events);
            if matches!(event, Event::MappingStart(..)) {
                outlines.push(outline);
            }
        }
        outlines
    }

    /// The outlines of a `List`'s `items`, followed by blank ones for items that have none, as behind an alias.
    pub fn into_items(self) -> impl Iterator<Item = Self> {
        let items = self.children.into_iter().filter(|(step, _)| step == ".items");
        items.flat_map(|(_, items)| items.children).map(|(_, item)| item).chain(iter::repeat_with(Self::default))
    }

    /// Gives each problem the line of its field or, if that is missing, of the nearest field around it.
    ///
    /// A document on one line gets none: programs generate those, and their users never see the text.
    pub fn locate(&self, problems: &mut [Problem]) {
        if self.last_line > self.line {
            for problem in problems {
                problem.line = Some(self.line_of(&format!(".{}", problem.field)));
            }
        }
    }

    /// The path and line of each empty value. Those in `status` are left out, since nothing reads that.
    pub fn empty_values(&self) -> Vec<(String, usize)> {
        let mut found = Vec::new();
        for (step, child) in self.children.iter().filter(|(step, _)| step != ".status") {
            child.find_empty_values(&step[1..], &mut found);
        }
        found
    }

    /// Reads the node that begins with `first`.
    fn read<'a>(text: &str, first: &Event<'a>, span: Span, rest: &mut impl Iterator<Item = (Event<'a>, Span)>) -> Self {
        let mut node = Self { line: span.start.line(), last_line: span.start.line(), ..Self::default() };
        match first {
            // The parser reports an empty value as `~`.
            Event::Scalar(value, ..) => {
                node.is_empty = value == "~" && span.slice(text).is_none_or(|it| !it.contains('~'))
            }
            Event::SequenceStart(..) => {
                while let Some((event, span)) = rest.next().filter(|(event, _)| event.is_node()) {
                    node.add(format!("[{}]", node.children.len()), Self::read(text, &event, span, rest));
                }
            }
            Event::MappingStart(..) => {
                while let Some((key, span)) = rest.next().filter(|(event, _)| event.is_node()) {
                    let line = Self::read(text, &key, span, rest).line;
                    let Some((event, span)) = rest.next() else { break };
                    let name = key.scalar().map_or("", |(name, _)| name);
                    node.add(format!(".{name}"), Self { line, ..Self::read(text, &event, span, rest) });
                }
            }
            _ => {}
        }
        node
    }

    fn add(&mut self, step: String, child: Self) {
        self.last_line = self.last_line.max(child.last_line);
        self.children.push((step, child));
    }

    fn line_of(&self, path: &str) -> usize {
        // A key may have dots in it, as `nvidia.com/gpu` does, so the longest that matches wins.
        let matches = self.children.iter().filter_map(|(step, child)| Some((path.strip_prefix(step.as_str())?, child)));
        let whole_steps = matches.filter(|(rest, _)| rest.is_empty() || rest.starts_with(['.', '[']));
        whole_steps.min_by_key(|(rest, _)| rest.len()).map_or(self.line, |(rest, child)| child.line_of(rest))
    }

    fn find_empty_values(&self, path: &str, found: &mut Vec<(String, usize)>) {
        if self.is_empty {
            found.push((path.into(), self.line));
        }
        for (step, child) in &self.children {
            child.find_empty_values(&format!("{path}{step:.100}"), found);
        }
    }
}
