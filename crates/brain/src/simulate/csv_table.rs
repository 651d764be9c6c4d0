//! Reads CSV files as spreadsheets save them.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{
    Error,
    number::{DecimalMark, Reading},
};

/// The wanted columns of a file.
pub struct Table<const N: usize> {
    file: File,
    columns: [Column; N],
    /// Each row, with its line number.
    rows: Vec<(u64, [String; N])>,
}

/// A column's name in the header, and what it holds.
#[derive(Clone, Copy)]
pub enum Column {
    Text(&'static str),
    Number(&'static str),
}

/// One field. Its errors name its file, line and column.
#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub text: &'a str,
    file: &'a File,
    line: u64,
    column: Column,
}

struct File {
    path: PathBuf,
    separator: u8,
    /// The decimal mark that its numbers use, if any of them is unambiguous.
    decimal_mark: Option<DecimalMark>,
}

impl<const N: usize> Table<N> {
    /// The header is the first row that names all `columns`. The separator is the first that gives such a row.
    pub fn parse(path: &Path, text: &str, columns: [Column; N]) -> Result<Self, Error> {
        for separator in *b",;\t|" {
            let mut reader = ReaderBuilder::new();
            reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
            let mut records = reader.from_reader(text.as_bytes()).into_records().filter_map(Result::ok);
            let Some((width, indices)) = records.find_map(|row| Some((row.len(), find_columns(&row, columns)?))) else {
                continue;
            };

            let mut rows = Vec::new();
            for row in records.filter(|row| row.iter().any(|cell| !cell.is_empty()) && !is_comment(&row[0])) {
                let line = row.position().map_or(0, csv::Position::line);
                if row.iter().skip(width).any(|cell| !cell.is_empty()) {
                    let why = format!("line {line} has more fields than the header: quote any with a separator in it");
                    return Err(Error::in_file(path, why));
                }
                rows.push((line, indices.map(|index| row.get(index).unwrap_or_default().to_owned())));
            }
            if rows.is_empty() {
                return Err(Error::in_file(path, "it has no rows under its header"));
            }
            let cells = rows.iter().flat_map(|(_, cells)| cells.iter().zip(columns));
            let numbers = cells.filter(|(_, column)| matches!(column, Column::Number(_)));
            let decimal_mark = DecimalMark::shown_by(numbers.map(|(text, _)| text.as_str()));
            return Ok(Self { file: File { path: path.into(), separator, decimal_mark }, columns, rows });
        }
        Err(Error::in_file(
            path,
            format!("it needs a header with the columns {}", columns.map(Column::name).join(", ")),
        ))
    }

    pub fn rows(&self) -> impl Iterator<Item = [Cell<'_>; N]> {
        self.rows.iter().map(|(line, cells)| {
            std::array::from_fn(|index| Cell {
                text: &cells[index],
                file: &self.file,
                line: *line,
                column: self.columns[index],
            })
        })
    }
}

impl Column {
    fn name(self) -> &'static str {
        let (Self::Text(name) | Self::Number(name)) = self;
        name
    }
}

impl Cell<'_> {
    /// A finite number that is not negative.
    pub fn number(&self) -> Result<f64, Error> {
        match Reading::of(self.text) {
            Reading::Certain { value, .. } if value.is_finite() && value >= 0.0 => Ok(value),
            Reading::Ambiguous { mark, as_fraction, as_thousands } => {
                match (self.file.decimal_mark, self.file.separator, mark) {
                    (Some(shown), ..) => Ok(if shown == mark { as_fraction } else { as_thousands }),
                    // Each of these two separators has its usual decimal mark.
                    (None, b',', DecimalMark::Point) | (None, b';', DecimalMark::Comma) => Ok(as_fraction),
                    (None, ..) => Err(self.refuse(format!(
                        "it may mean {as_thousands} or {as_fraction}: write one of those, with no thousands separator"
                    ))),
                }
            }
            _ => Err(self.refuse("write a number from 0 up, with no unit")),
        }
    }

    /// A whole number from 1 up. `2.000` is two thousand if the file has decimal commas, and is never two.
    pub fn count(&self) -> Result<u32, Error> {
        let value = match Reading::of(self.text) {
            Reading::Certain { value, .. } => Some(value),
            Reading::Ambiguous { mark, as_thousands, .. } => {
                self.file.decimal_mark.is_some_and(|shown| shown != mark).then_some(as_thousands)
            }
            Reading::NotANumber => None,
        };
        match value {
            Some(value) if (1.0..=1e9).contains(&value) && value.fract() == 0.0 => Ok(value as u32),
            _ => Err(self.refuse("write a whole number from 1 up, with no thousands separator")),
        }
    }

    pub fn refuse(&self, advice: impl Display) -> Error {
        let content = if self.text.is_empty() { "empty".into() } else { format!("`{:.40}`", self.text) };
        Error::in_file(&self.file.path, format!("on line {}, {} is {content}: {advice}", self.line, self.column.name()))
    }
}

/// The index of each of `columns` in `header`. Case, spaces and punctuation do not count.
fn find_columns<const N: usize>(header: &StringRecord, columns: [Column; N]) -> Option<[usize; N]> {
    let letters = |name: &str| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
    let indices = columns.iter().map(|column| header.iter().position(|name| letters(name) == letters(column.name())));
    indices.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// A spreadsheet's error values, such as `#DIV/0!` and `#N/A`, begin with `#` too. Their rows must not vanish.
fn is_comment(first_cell: &str) -> bool {
    let Some(rest) = first_cell.strip_prefix('#') else { return false };
    let is_error_value =
        rest.chars().all(|it| it.is_ascii_uppercase() || "/0!?".contains(it)) && rest.contains(['/', '!', '?']);
    !is_error_value
}
