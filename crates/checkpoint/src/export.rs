//! Writes one entry of a checkpoint as plain safetensors, in the layout that transformers loads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use serde_json::{Value, json};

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

/// The tensors of one safetensors file, with their names in it.
type Shard<'a> = Vec<(String, Pieces<'a>)>;

const MODEL: &str = "model";
const ADAPTER: &str = "adapter_model";
/// If a tensor differed between ranks, each rank stores its own copy under a key that contains this.
const OWN_COPY: &str = "/@=";

/// Writes the tensors under `key` to `folder`, in files of about `shard_bytes`. It holds one tensor at a time.
///
/// After each tensor, `report` is called with that tensor's size and the total size, in bytes.
pub async fn export(
    stored: &Stored,
    key: &str,
    folder: &Path,
    shard_bytes: u64,
    report: impl Fn(u64, u64),
) -> Result<Exported, Error> {
    let headers = stored.headers().await?;
    let (model, adapter) = select(&headers, key)?;
    let tensors = model.len() + adapter.len();
    let model_size = size_of_all(&model);
    let total_size = model_size + size_of_all(&adapter);

    let mut shards = into_shards(model, shard_bytes);
    let mut texts = Vec::new();
    if shards.len() > 1 {
        let weight_map = shards.iter().flat_map(|(file, shard)| shard.iter().map(move |(name, _)| (name, file)));
        let index = json!({"metadata": {"total_size": model_size}, "weight_map": BTreeMap::from_iter(weight_map)});
        texts.push(("model.safetensors.index.json", index.to_string()));
    }
    texts.extend(text_of(&headers, key, "config.json").map(|text| ("config.json", text.clone())));

    let failed = |cause: io::Error| Error::storage(format!("write to {}", folder.display()), cause);
    fs::create_dir_all(folder).map_err(failed)?;
    let mut names = fs::read_dir(folder).map_err(failed)?.flatten().map(|entry| entry.file_name());
    if let Some(name) = names.find(|name| name.to_string_lossy().ends_with(".safetensors")) {
        let there = folder.join(name);
        return Err(Error::Refused(format!("{} exists: remove it, or export to another folder", there.display())));
    }
    if let Some(text) = text_of(&headers, key, "adapter_config.json") {
        // The base model may have been trained or resized too, so the adapter names the one that is beside it.
        let mut config: serde_json::Map<String, Value> = serde_json::from_str(text)
            .map_err(|cause| Error::damaged(stored.file(0), format!("has a bad adapter_config.json: {cause}")))?;
        config
            .insert("base_model_name_or_path".into(), folder.canonicalize().map_err(failed)?.to_string_lossy().into());
        config.insert("revision".into(), Value::Null);
        texts.push(("adapter_config.json", format!("{:#}", Value::Object(config))));
        shards.push((format!("{ADAPTER}.safetensors"), adapter));
    }

    for (name, shard) in &shards {
        let mut file = File::create(folder.join(format!("{name}.new"))).map_err(failed)?;
        file.write_all(&header(shard)).map_err(failed)?;
        for (_, pieces) in shard {
            file.write_all(&assemble(stored, pieces).await?).map_err(failed)?;
            report(size_of(pieces), total_size);
        }
    }
    let mut files = Vec::new();
    for (name, _) in shards {
        fs::rename(folder.join(format!("{name}.new")), folder.join(&name)).map_err(failed)?;
        files.push(name);
    }
    for (name, text) in texts {
        fs::write(folder.join(name), text).map_err(failed)?;
        files.push(name.into());
    }
    Ok(Exported { tensors, files })
}

/// The model's and the adapter's tensors under `key`, the largest element size first. A tied tensor appears under each
/// of its names.
fn select<'a>(headers: &'a [Header], key: &str) -> Result<(Shard<'a>, Shard<'a>), Error> {
    let mut all: BTreeMap<&str, Pieces> = BTreeMap::new();
    for (rank, header) in (0..).zip(headers) {
        for piece in &header.pieces {
            all.entry(&piece.placement.key).or_default().push((rank, piece));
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
    let chosen = all.iter().filter(|(full, _)| !full.contains(OWN_COPY));
    let mut tensors: Vec<_> = chosen.filter_map(|(full, pieces)| Some((*full, name(full)?, pieces.clone()))).collect();
    tensors.sort_by_key(|(_, _, pieces)| std::cmp::Reverse(pieces[0].1.element_size()));
    if tensors.is_empty() {
        let entries = Vec::from_iter(BTreeSet::from_iter(all.keys().filter_map(|full| full.split('/').next())));
        return Err(Error::Refused(format!(
            "the checkpoint has no tensors under `{key}`. It has: {}. Choose one with --key, or all with --key=''",
            entries.join(", ")
        )));
    }
    check(headers, key, tensors.iter().map(|(_, _, pieces)| pieces[0].1.placement.key.as_str()).collect())?;

    let layout: BTreeMap<_, _> = headers.iter().filter_map(|header| header.export.layouts.get(key)).flatten().collect();
    let mut model = Vec::new();
    let mut adapter = Vec::new();
    for (full, name, pieces) in tensors {
        match layout.get(&full.to_owned()) {
            Some((stem, names)) => {
                let shard = if stem == ADAPTER { &mut adapter } else { &mut model };
                shard.extend(names.iter().map(|name| (name.clone(), pieces.clone())));
            }
            None if layout.is_empty() => model.push((name, pieces)),
            None => {}
        }
    }
    Ok((model, adapter))
}

/// Refuses an export that would not load as the model that was trained.
fn check(headers: &[Header], key: &str, tensors: BTreeSet<&str>) -> Result<(), Error> {
    let mut differing = headers.iter().flat_map(|header| &header.export.differing);
    if let Some((name, _)) = differing.find(|(name, is_portable)| !**is_portable && tensors.contains(name.as_str())) {
        return Err(Error::Refused(format!(
            "{name} differed between the ranks, so no one tensor stands for it: choose another entry with --key, \
             or load the checkpoint with as many ranks and put it together there"
        )));
    }

    let is_described = headers.iter().any(|header| header.export.layouts.contains_key(key));
    let any_has = |word: &str| tensors.iter().any(|name| name.contains(word));
    let has_adapter = any_has(".base_layer.") && (any_has(".lora_") || any_has(".default"));
    let is_undescribed = has_adapter && !is_described && text_of(headers, key, "config.json").is_some();
    let refusal = headers.iter().find_map(|header| header.export.refusals.get(key)).map(String::as_str);
    match refusal.or(is_undescribed.then_some("the checkpoint lacks its adapter's settings")) {
        Some(why) => Err(Error::Refused(format!(
            "cannot export the PEFT model `{key}` for from_pretrained, since {why}: load it with flexor.Checkpointer \
             and call its save_pretrained, or take the bare tensors with --key=''"
        ))),
        None => Ok(()),
    }
}

fn text_of<'a>(headers: &'a [Header], key: &str, name: &str) -> Option<&'a String> {
    headers.iter().find_map(|header| header.export.files.get(&format!("{key}/{name}")))
}

/// Splits the model's tensors into files of about `shard_bytes`, and names the files.
fn into_shards(tensors: Shard<'_>, shard_bytes: u64) -> Vec<(String, Shard<'_>)> {
    let mut shards: Vec<Shard> = Vec::new();
    let mut size = 0;
    for tensor in tensors {
        size += size_of(&tensor.1);
        match shards.last_mut().filter(|_| size <= shard_bytes) {
            Some(shard) => shard.push(tensor),
            None => {
                size = size_of(&tensor.1);
                shards.push(vec![tensor]);
            }
        }
    }
    let count = shards.len();
    let suffix = |number: usize| if count > 1 { format!("-{number:05}-of-{count:05}") } else { String::new() };
    (1..).zip(shards).map(|(number, shard)| (format!("{MODEL}{}.safetensors", suffix(number)), shard)).collect()
}

fn size_of_all(shard: &Shard) -> u64 {
    shard.iter().map(|(_, pieces)| size_of(pieces)).sum()
}

fn size_of(pieces: &Pieces) -> u64 {
    pieces[0].1.placement.whole.iter().product::<u64>() * pieces[0].1.element_size()
}

fn header(shard: &Shard) -> Vec<u8> {
    let mut entries = json!({"__metadata__": {"format": "pt"}});
    let mut end = 0;
    for (name, pieces) in shard {
        let Piece { dtype, placement, .. } = pieces[0].1;
        let start = end;
        end += size_of(pieces);
        entries[name] =
            json!(Tensor { dtype: dtype.clone(), shape: placement.whole.clone(), data_offsets: [start, end] });
    }
    let mut text = entries.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

async fn assemble(stored: &Stored, pieces: &Pieces<'_>) -> Result<Vec<u8>, Error> {
    let (rank, first) = pieces[0];
    let is_alike = |piece: &Piece| (&piece.dtype, &piece.placement.whole) == (&first.dtype, &first.placement.whole);
    let present: u64 = pieces.iter().map(|(_, piece)| piece.bytes.end - piece.bytes.start).sum();
    if present < size_of(pieces) || !pieces.iter().all(|(_, piece)| is_alike(piece)) {
        return Err(Error::damaged(
            stored.file(rank),
            format!("and the other parts lack some of {}", first.placement.key),
        ));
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

/// The index in the flattened whole tensor at which the piece's `row` begins. A row runs along the last axis.
fn first_element(piece: &Piece, row: u64) -> u64 {
    let mut rest = row * piece.shape.last().unwrap_or(&1);
    let mut stride = 1;
    let mut start = 0;
    for axis in (0..piece.shape.len()).rev() {
        start += (piece.placement.at[axis] + rest % piece.shape[axis]) * stride;
        rest /= piece.shape[axis];
        stride *= piece.placement.whole[axis];
    }
    start
}
