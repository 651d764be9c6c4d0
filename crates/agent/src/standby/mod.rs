//! The warm standby: a Python interpreter that has made the script's imports, and that workers are forked from.

mod cold_imports;
pub mod handle;
pub mod import;
pub mod preloader;
