//! Reads the header of a part. `python/flexor/checkpoint/part.py` writes it.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, thread_pool};

const VERSION: u32 = 1;
/// The bytes before the header, which give its length.
pub const PREFIX: u64 = 8;
/// What one thread scans at a time. It is a multiple of every element's size.
const SCAN_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Header {
    pub pieces: Vec<Piece>,
    /// For each tied tensor, the key that its elements are under.
    pub aliases: BTreeMap<String, String>,
    pub export: Export,
}

/// What only an export reads.
#[derive(Debug, Default)]
pub struct Export {
    /// Text files, by key.
    pub files: BTreeMap<String, String>,
    /// For each model with an adapter: for each tensor to export, the stem of its file and its names there.
    pub layouts: BTreeMap<String, BTreeMap<String, (String, Vec<String>)>>,
    /// For each model that cannot be exported, why.
    pub refusals: BTreeMap<String, String>,
    /// For each key that differed between ranks, whether the first rank's value can be used for all.
    pub differing: BTreeMap<String, bool>,
}

/// A rectangular block of one tensor.
#[derive(Debug)]
pub struct Piece {
    pub placement: Placement,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Where its data is in the part.
    pub bytes: Range<u64>,
}

#[derive(Debug, Deserialize)]
/// Where a piece belongs: in the tensor `key` of shape `whole`, at the offset `at`.
pub struct Placement {
    pub key: String,
    pub whole: Vec<u64>,
    pub at: Vec<u64>,
    /// Whether a NaN in it means that training has diverged.
    pub trained: bool,
    /// Whether an infinity does too.
    #[serde(default)]
    pub finite: bool,
}

/// An entry of a safetensors header.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<u64>,
    pub data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Metadata {
    flexor: String,
}

#[derive(Deserialize)]
struct FlexorMetadata {
    version: u32,
    pieces: BTreeMap<String, Placement>,
    aliases: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
    #[serde(default)]
    layouts: BTreeMap<String, BTreeMap<String, (String, Vec<String>)>>,
    #[serde(default)]
    refusals: BTreeMap<String, String>,
    #[serde(default)]
    differing: BTreeMap<String, bool>,
}

impl Header {
    /// Where the header of the part that begins with `start` is.
    pub fn range(start: &[u8]) -> Range<u64> {
        PREFIX..PREFIX.saturating_add(start.first_chunk().copied().map_or(0, u64::from_le_bytes))
    }

    pub fn parse(file: &str, text: &[u8]) -> Result<Self, Error> {
        let unreadable = |cause: serde_json::Error| Error::damaged(file, format!("has a bad header: {cause}"));
        let entries: BTreeMap<String, &RawValue> = serde_json::from_slice(text).map_err(unreadable)?;
        let entry = |name: &str| entries.get(name).map_or("null", |raw| raw.get());
        let metadata: Metadata = serde_json::from_str(entry("__metadata__")).map_err(unreadable)?;
        let FlexorMetadata { version, pieces, aliases, files, layouts, refusals, differing } =
            serde_json::from_str(&metadata.flexor).map_err(unreadable)?;
        let export = Export { files, layouts, refusals, differing };
        if version > VERSION {
            return Err(Error::TooNew(file.into(), version));
        }

        let piece = |(name, placement): (String, Placement)| {
            let Tensor { dtype, shape, data_offsets } = serde_json::from_str(entry(&name)).map_err(unreadable)?;
            let [start, end] = data_offsets.map(|offset| offset.saturating_add(PREFIX + text.len() as u64));
            let piece = Piece { placement, dtype, shape, bytes: start..end };
            if piece.is_sound() { Ok(piece) } else { Err(Error::damaged(file, format!("misplaces {name}"))) }
        };
        Ok(Self { pieces: pieces.into_iter().map(piece).collect::<Result<_, _>>()?, aliases, export })
    }
}

impl Piece {
    pub fn element_size(&self) -> u64 {
        let bits: String =
            self.dtype.chars().skip(1).skip_while(|it| *it == 'F').take_while(char::is_ascii_digit).collect();
        bits.parse::<u64>().map_or(1, |bits| bits / 8)
    }

    fn is_sound(&self) -> bool {
        let Placement { whole, at, .. } = &self.placement;
        let size = |shape: &[u64]| shape.iter().try_fold(self.element_size(), |size, &side| size.checked_mul(side));
        let fits = |axis: usize| at[axis].checked_add(self.shape[axis]).is_some_and(|end| end <= whole[axis]);
        [at.len(), self.shape.len()] == [whole.len(); 2]
            && (0..whole.len()).all(fits)
            && size(whole).is_some()
            && size(&self.shape) == self.bytes.end.checked_sub(self.bytes.start)
    }
}

/// The key of a tensor of which the parts lack some elements.
pub fn first_incomplete(headers: &[Header]) -> Option<&str> {
    let mut missing: BTreeMap<&str, u64> = BTreeMap::new();
    for Piece { placement, shape, .. } in headers.iter().flat_map(|header| &header.pieces) {
        let count = missing.entry(&placement.key).or_insert_with(|| placement.whole.iter().product());
        *count = count.saturating_sub(shape.iter().product());
    }
    missing.into_iter().find_map(|(key, count)| (count > 0).then_some(key))
}

/// The key of the first tensor whose NaN or infinity shows that training has diverged.
pub fn first_non_finite(part: &[u8]) -> Result<Option<String>, Error> {
    let slice = |range: Range<u64>| {
        part.get(range.start as usize..range.end as usize).ok_or_else(|| Error::damaged("the part", "is cut short"))
    };
    let pieces = Header::parse("the part", slice(Header::range(part))?)?.pieces;
    let mut chunks = Vec::new();
    for piece in pieces.iter().filter(|piece| piece.placement.trained) {
        chunks.extend(slice(piece.bytes.clone())?.chunks(SCAN_BYTES).map(|chunk| (piece, chunk)));
    }
    Ok(thread_pool::find_map(&chunks, part.len() / SCAN_BYTES, |(Piece { dtype, placement, .. }, chunk)| {
        has_non_finite(dtype, placement.finite, chunk).then(|| placement.key.clone())
    }))
}

fn has_non_finite(dtype: &str, by_infinity: bool, bytes: &[u8]) -> bool {
    /// Without the sign bit, a NaN is a greater integer than infinity. The fold has no early exit, so that it is
    /// vectorised.
    macro_rules! exceeds {
        ($integer:ty, $infinity:expr) => {{
            let greatest_sound = $infinity - <$integer>::from(by_infinity);
            let magnitudes = bytes.as_chunks().0.iter().map(|&it| <$integer>::from_le_bytes(it) & <$integer>::MAX);
            magnitudes.fold(false, |found, magnitude| found | (magnitude > greatest_sound))
        }};
    }
    match dtype {
        "F64" => exceeds!(i64, 0x7ff << 52),
        "F32" | "C64" => exceeds!(i32, 0xff << 23),
        "BF16" => exceeds!(i16, 0xff << 7),
        "F16" => exceeds!(i16, 0x1f << 10),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damage_to_a_header_makes_its_reader_panic() {
        let part =
            include_bytes!("../../../tests/checkpoint/version-1/step-00000042-66370f5e4db6b/part-00000.safetensors");
        assert_eq!(first_non_finite(part), Ok(None));
        let mut random = fastrand::Rng::with_seed(0);
        let mut accepted = 0;
        for _ in 0..5000 {
            let at = random.usize(8..Header::range(part).end as usize);
            let mut part = part.to_vec();
            let word = random.choice(["0", "9", "18446744073709551615", "4294967296", ",1", "\"", "]", ""]).unwrap();
            let length = Header::range(&part).end - PREFIX + word.len() as u64 - 1;
            part.splice(at..=at, word.bytes());
            part[..8].copy_from_slice(&length.to_le_bytes());
            accepted += usize::from(first_non_finite(&part).is_ok());
            if let Ok(header) = Header::parse("it", &part[8..][..length as usize]) {
                first_incomplete(&[header]);
            }
        }
        assert!((100..4900).contains(&accepted));
    }

    #[test]
    fn a_nan_is_told_from_an_infinity_in_each_width() {
        let cases: [(&str, &[u8], &[u8]); 4] = [
            ("F64", &f64::NAN.to_le_bytes(), &f64::NEG_INFINITY.to_le_bytes()),
            ("F32", &f32::NAN.to_le_bytes(), &f32::NEG_INFINITY.to_le_bytes()),
            ("BF16", &[0xc0, 0xff], &[0x80, 0xff]),
            ("F16", &[0x01, 0x7c], &[0x00, 0xfc]),
        ];
        for (dtype, nan, infinity) in cases {
            assert!(!has_non_finite(dtype, false, &infinity.repeat(99)), "{dtype}");
            assert!(has_non_finite(dtype, true, infinity) && !has_non_finite(dtype, true, &[0x7b; 64]), "{dtype}");
            assert!(has_non_finite(dtype, false, &[&infinity.repeat(99), nan].concat()), "{dtype}");
        }
    }
}
