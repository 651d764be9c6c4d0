//! Reads numbers as spreadsheets write them in any country: `1,200.5`, `1.200,5` or `1 200,5`.

/// What comes before a number's fraction. The other mark may then separate its thousands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// What a text may mean as a number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    NotANumber,
    Certain {
        value: f64,
        /// The decimal mark that this text proves its file to use, if any.
        mark: Option<DecimalMark>,
    },
    /// A text such as `1.200`, whose one mark may begin a fraction or separate thousands.
    Ambiguous {
        mark: DecimalMark,
        as_fraction: f64,
        as_thousands: f64,
    },
}

impl Reading {
    pub fn of(text: &str) -> Self {
        use DecimalMark::{Comma, Point};
        match (parse(text, '.', ','), parse(text, ',', '.')) {
            (None, None) => Self::NotANumber,
            (Some(value), None) => Self::Certain { value, mark: Some(Point) },
            (None, Some(value)) => Self::Certain { value, mark: Some(Comma) },
            (Some(as_fraction), Some(as_thousands)) if text.contains('.') => {
                Self::Ambiguous { mark: Point, as_fraction, as_thousands }
            }
            (Some(as_thousands), Some(as_fraction)) if text.contains(',') => {
                Self::Ambiguous { mark: Comma, as_fraction, as_thousands }
            }
            (Some(value), Some(_)) => Self::Certain { value, mark: None },
        }
    }
}

impl DecimalMark {
    /// The mark that the numbers of one file show, unless they show none or both.
    pub fn shown_by<'a>(numbers: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut marks = numbers.filter_map(|text| match Reading::of(text) {
            Reading::Certain { mark, .. } => mark,
            _ => None,
        });
        marks.next().filter(|first| marks.all(|mark| mark == *first))
    }
}

/// Thousands may also be separated by any kind of space, or by an apostrophe.
fn parse(text: &str, decimal_mark: char, thousands_mark: char) -> Option<f64> {
    let (whole, fraction) = text.split_at(text.find(decimal_mark).unwrap_or(text.len()));
    let groups =
        Vec::from_iter(whole.split(|it: char| it == thousands_mark || it.is_whitespace() || "'’".contains(it)));
    if let [first, rest @ ..] = &groups[..]
        && !rest.is_empty()
    {
        let are_digits = groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
        let starts_well = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if !are_digits || !starts_well || rest.iter().any(|group| group.len() != 3) {
            return None;
        }
    }
    (groups.concat() + &fraction.replacen(decimal_mark, ".", 1)).parse().ok()
}
