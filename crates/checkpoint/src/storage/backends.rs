//! The storage back ends, chosen by a path's scheme. A back end must be able to list folders, read ranges, and create a
//! file only if it is absent.

use std::{error::Error, path::PathBuf, sync::Arc, time::Duration};

use object_store::{
    ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    local::LocalFileSystem,
    memory::InMemory,
    path::Path,
    prefix::PrefixStore,
};

/// The scheme of a path with no storage behind it, whose snapshots live only in the keepers' memory.
pub const NO_STORAGE: &str = "memory";

pub struct Backend {
    /// Its root is the checkpoint path.
    pub store: Arc<dyn ObjectStore>,
    /// The same path, if it is in a file system.
    pub folder: Option<PathBuf>,
}

/// `variables` are the environment of whoever named the path, which has the endpoint and the credentials.
pub fn open(path: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Backend, Box<dyn Error>> {
    match path.split_once("://") {
        Some(("s3", rest)) => {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let store = PrefixStore::new(s3(bucket, variables).build()?, Path::parse(prefix)?);
            Ok(Backend { store: Arc::new(store), folder: None })
        }
        Some((NO_STORAGE, _)) => Ok(Backend { store: Arc::new(InMemory::new()), folder: None }),
        Some(_) => Err("give a folder, or s3://bucket/prefix".into()),
        None => folder(path),
    }
}

fn folder(path: &str) -> Result<Backend, Box<dyn Error>> {
    // Ask the file system only if the path has `..` in it, since a mount that hangs would hang the caller.
    let climbs = path.split('/').any(|name| name == "..");
    let folder = if climbs { std::fs::canonicalize(path) } else { std::path::absolute(path) }?;
    let store = PrefixStore::new(LocalFileSystem::new().with_fsync(true), Path::from_absolute_path(&folder)?);
    Ok(Backend { store: Arc::new(store), folder: Some(folder) })
}

fn s3(bucket: &str, variables: impl IntoIterator<Item = (String, String)>) -> AmazonS3Builder {
    _ = crate::crypto_provider().install_default();

    let retry = RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
    let client = AmazonS3ConfigKey::Client;
    // The default of 30 s covers a whole request, which is too short for a block of a part on a congested link.
    let mut builder = AmazonS3Builder::new().with_retry(retry).with_config(client(ClientConfigKey::Timeout), "5m");
    for (name, value) in variables.into_iter().filter(|(name, _)| name.starts_with("AWS_")) {
        if name.starts_with("AWS_ENDPOINT") && value.starts_with("http://") {
            builder = builder.with_allow_http(true);
        }
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    builder.with_bucket_name(bucket)
}
