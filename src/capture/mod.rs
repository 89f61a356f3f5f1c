//! Frames from interfaces and from files.

mod bpf;
mod compression;
mod file_format;
mod file_set;
mod interleaved_reader;
mod kernel_filter;
mod live;
mod merge;
mod reader;
#[cfg_attr(not(target_pointer_width = "64"), path = "shared_unsupported.rs")]
mod shared;
mod timestamp_filter;
mod writer;

pub use self::compression::open_decompressed;
pub use self::file_set::FileSet;
pub use self::live::{BLOCK_TIMEOUT, BatchSender, LiveCapture, MIN_REUSED_BATCH_PACKETS, Source};
pub use self::merge::Merger;
pub use self::reader::Reader;
pub use self::shared::SharedCapture;
pub use self::writer::PcapWriter;
