//! Writes one entry of a checkpoint as plain safetensors, in the layout that transformers loads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use serde_json::json;

use crate::{
    Error, Stored,
    part::{Header, Piece, Tensor},
};

/// What [`export`] wrote.
#[derive(Debug)]
pub struct Exported {
    /// How many tensors.
    pub tensors: usize,
    /// The names of the files.
    pub files: Vec<String>,
}

/// The pieces of one tensor, each with the rank of its part.
type Pieces<'a> = Vec<(u32, &'a Piece)>;

/// Writes the tensors under `key` to `folder`, in files of about `shard_bytes`. It holds one tensor at a time.
///
/// `report` is given the bytes of each tensor that has been written, and those of all.
pub async fn export(
    stored: &Stored,
    key: &str,
    folder: &Path,
    shard_bytes: u64,
    report: impl Fn(u64, u64),
) -> Result<Exported, Error> {
    let headers = stored.headers().await?;
    let tensors = select(&headers, key)?;

    let mut shards: Vec<(Vec<(&String, &Pieces)>, u64)> = Vec::new();
    for (name, pieces) in &tensors {
        match shards.last_mut().filter(|(_, size)| size + size_of(pieces) <= shard_bytes) {
            Some((shard, size)) => _ = (shard.push((name, pieces)), *size += size_of(pieces)),
            None => shards.push((vec![(name, pieces)], size_of(pieces))),
        }
    }

    let failed = |cause: io::Error| Error::storage(format!("write to {}", folder.display()), cause);
    fs::create_dir_all(folder).map_err(failed)?;
    let mut names = fs::read_dir(folder).map_err(failed)?.flatten().map(|entry| entry.file_name());
    if let Some(name) = names.find(|name| name.to_string_lossy().ends_with(".safetensors")) {
        let there = folder.join(name);
        return Err(Error::Refused(format!("{} exists: remove it, or export to another folder", there.display())));
    }

    let total_size: u64 = shards.iter().map(|(_, size)| size).sum();
    let (mut files, mut weight_map) = (Vec::new(), BTreeMap::new());
    for (number, (shard, _)) in (1..).zip(&shards) {
        let suffix = if shards.len() > 1 { format!("-{number:05}-of-{:05}", shards.len()) } else { String::new() };
        let name = format!("model{suffix}.safetensors");
        let staged = folder.join(format!("{name}.new"));
        let mut file = File::create(&staged).map_err(failed)?;
        file.write_all(&header(shard)).map_err(failed)?;
        for (tensor, pieces) in shard {
            file.write_all(&assemble(stored, pieces).await?).map_err(failed)?;
            report(size_of(pieces), total_size);
            weight_map.insert(tensor, name.clone());
        }
        files.push(name);
    }
    for name in &files {
        fs::rename(folder.join(format!("{name}.new")), folder.join(name)).map_err(failed)?;
    }

    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}).to_string();
    let config = headers.iter().find_map(|header| header.files.get(&format!("{key}/config.json")));
    for (name, text) in
        [("model.safetensors.index.json", Some(&index).filter(|_| shards.len() > 1)), ("config.json", config)]
    {
        if let Some(text) = text {
            fs::write(folder.join(name), text).map_err(failed)?;
            files.push(name.into());
        }
    }
    Ok(Exported { tensors: tensors.len(), files })
}

/// The tensors under `key`, by their names in a `state_dict`, the widest elements first. Tied ones are repeated.
fn select<'a>(headers: &'a [Header], key: &str) -> Result<Vec<(String, Pieces<'a>)>, Error> {
    let mut all: BTreeMap<&str, Pieces> = BTreeMap::new();
    for (rank, header) in (0..).zip(headers) {
        for piece in &header.pieces {
            all.entry(&piece.place.key).or_default().push((rank, piece));
        }
    }
    for (alias, same) in headers.iter().flat_map(|header| &header.aliases) {
        if let Some(pieces) = all.get(same.as_str()).cloned() {
            all.entry(alias).or_insert(pieces);
        }
    }

    let name = |full: &str| {
        let name = if key.is_empty() { full } else { full.strip_prefix(key)?.strip_prefix('/')? };
        Some(name.replace('/', ".").replace("%2F", "/").replace("%40", "@").replace("%25", "%"))
    };
    let mut tensors: Vec<_> = all.iter().filter_map(|(full, pieces)| Some((name(full)?, pieces.clone()))).collect();
    tensors.sort_by_key(|(_, pieces)| std::cmp::Reverse(pieces[0].1.element_size()));
    if tensors.is_empty() {
        let entries = Vec::from_iter(BTreeSet::from_iter(all.keys().filter_map(|full| full.split('/').next())));
        return Err(Error::Refused(format!(
            "the checkpoint has no tensors under `{key}`. It has: {}. Choose one with --key, or all with --key=''",
            entries.join(", ")
        )));
    }
    Ok(tensors)
}

fn size_of(pieces: &Pieces) -> u64 {
    pieces[0].1.place.whole.iter().product::<u64>() * pieces[0].1.element_size()
}

fn header(shard: &[(&String, &Pieces)]) -> Vec<u8> {
    let (mut entries, mut end) = (json!({"__metadata__": {"format": "pt"}}), 0);
    for &(name, pieces) in shard {
        let (Piece { dtype, place, .. }, start) = (pieces[0].1, end);
        end += size_of(pieces);
        entries[name] = json!(Tensor { dtype: dtype.clone(), shape: place.whole.clone(), data_offsets: [start, end] });
    }
    let mut text = entries.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

async fn assemble(stored: &Stored, pieces: &Pieces<'_>) -> Result<Vec<u8>, Error> {
    let (rank, first) = pieces[0];
    let is_alike = |piece: &Piece| (&piece.dtype, &piece.place.whole) == (&first.dtype, &first.place.whole);
    let present: u64 = pieces.iter().map(|(_, piece)| piece.bytes.end - piece.bytes.start).sum();
    if present < size_of(pieces) || !pieces.iter().all(|(_, piece)| is_alike(piece)) {
        return Err(Error::damaged(stored.file(rank), format!("and the other parts lack some of {}", first.place.key)));
    }

    let mut whole = vec![0; size_of(pieces) as usize];
    for &(rank, piece) in pieces.iter().filter(|(_, piece)| !piece.bytes.is_empty()) {
        let bytes = stored.read(rank, piece.bytes.clone()).await?;
        let row_size = piece.shape.last().unwrap_or(&1) * piece.element_size();
        for (row, data) in (0..).zip(bytes.chunks(row_size as usize)) {
            let start = (first_element(piece, row) * piece.element_size()) as usize;
            whole[start..][..data.len()].copy_from_slice(data);
        }
    }
    Ok(whole)
}

/// Where in the whole tensor the `row`th run along the piece's last axis begins.
fn first_element(piece: &Piece, row: u64) -> u64 {
    let (mut rest, mut stride, mut start) = (row * piece.shape.last().unwrap_or(&1), 1, 0);
    for axis in (0..piece.shape.len()).rev() {
        start += (piece.place.at[axis] + rest % piece.shape[axis]) * stride;
        (rest, stride) = (rest / piece.shape[axis], stride * piece.place.whole[axis]);
    }
    start
}
