//! Decompresses gzip, zstd and xz input. File names are unreliable, so the first bytes decide.

use std::io::{self, BufReader, Read};

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

const MAGIC_BYTES: u64 = 6;
/// Covers `xz -9` and `zstd --long`. A file's header could otherwise demand gigabytes.
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

enum Compression {
    Gzip,
    Zstd,
    Xz,
    Unsupported(&'static str),
}

/// Reads the first bytes of `source`, and returns them with the compression that they indicate.
fn read_magic(source: impl Read) -> io::Result<(Vec<u8>, Option<Compression>)> {
    let mut magic = Vec::new();
    source.take(MAGIC_BYTES).read_to_end(&mut magic)?;
    let compression = match magic[..] {
        [0x1f, 0x8b, ..] => Some(Compression::Gzip),
        // A zstd frame, or the skippable frame with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Some(Compression::Zstd)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Some(Compression::Xz),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Compression::Unsupported("bzip2")),
        [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => {
            Some(Compression::Unsupported("lz4"))
        }
        _ => None,
    };
    Ok((magic, compression))
}

pub(super) fn is_compressed(source: impl Read) -> bool {
    matches!(read_magic(source), Ok((_, Some(_))))
}

/// Returns the content of `source`. An unsupported compression is an error that names it.
pub fn open_decompressed<'a>(
    mut source: impl Read + Send + 'a,
) -> io::Result<Box<dyn Read + Send + 'a>> {
    let (magic, compression) = read_magic(&mut source)?;
    let source = io::Cursor::new(magic).chain(source);
    Ok(match compression {
        None => Box::new(source),
        Some(Compression::Gzip) => Box::new(MultiGzDecoder::new(source)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::new(source)?),
        Some(Compression::Xz) => Box::new(XzReader::new_mem_limit(
            BufReader::new(source),
            true,
            MAX_XZ_MEMORY_KIB,
        )),
        Some(Compression::Unsupported(format)) => {
            let message = format!(
                "{format} compression is not supported; decompress the file with `{format} -d`, or use gzip, zstd or xz"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
    })
}
