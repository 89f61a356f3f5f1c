//! Reads one capture into batches. Frames are decoded in the buffer that they were read into.

use std::io::{self, Read};

use super::compression::open_decompressed;
use super::file_format::{Container, FormatError, Record};
use super::timestamp_filter::TimestampFilter;
use crate::packet::{Batch, Decoder};

/// A batch and its decoded packets stay in the cache of one core.
const BATCH_BYTES: usize = 96 << 10;

/// A failure to read a capture. Each message follows the file's path.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Damaged(#[from] FormatError),
    #[error("ends in the middle of a packet")]
    CutOff,
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

/// A streaming reader of one pcap or pcapng file.
pub struct Reader<'a> {
    source: Box<dyn Read + Send + 'a>,
    container: Container,
    /// The start of a record whose end has not been read yet.
    partial_record: Vec<u8>,
    timestamp_filter: TimestampFilter,
}

impl<'a> Reader<'a> {
    /// Opens `source`, which may be compressed.
    pub fn new(source: impl Read + Send + 'a) -> io::Result<Self> {
        Ok(Self::from_decompressed(open_decompressed(source)?))
    }

    pub(super) fn from_decompressed(source: Box<dyn Read + Send + 'a>) -> Self {
        Self {
            source,
            container: Container::Unknown,
            partial_record: Vec::new(),
            timestamp_filter: TimestampFilter::default(),
        }
    }

    /// Refills `batch`, and returns whether more may follow. After an error, the batch holds the
    /// packets before it.
    pub fn fill(&mut self, decoder: &mut Decoder, batch: &mut Batch) -> Result<bool, ReadError> {
        let result = self.read_records(decoder, batch);
        if !matches!(result, Ok(true)) {
            self.timestamp_filter.flush(decoder, batch);
        }
        result
    }

    fn read_records(
        &mut self,
        decoder: &mut Decoder,
        batch: &mut Batch,
    ) -> Result<bool, ReadError> {
        batch.clear_packets();
        let mut filled = self.partial_record.len();
        batch.bytes.resize(BATCH_BYTES.max(2 * filled), 0);
        batch.bytes[..filled].copy_from_slice(&self.partial_record);
        let mut outcome = Ok(true);
        while filled < batch.bytes.len() && matches!(outcome, Ok(true)) {
            match self.source.read(&mut batch.bytes[filled..]) {
                Ok(0) => outcome = Ok(false),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    outcome = Err(ReadError::CutOff)
                }
                Err(error) => outcome = Err(error.into()),
            }
        }
        let mut offset = 0;
        while let Some((record, length)) = self.container.next(&batch.bytes[offset..filled])? {
            if let Record::Frame(frame, data) = record {
                let range = offset + data.start..offset + data.end;
                self.timestamp_filter
                    .add_frame(decoder, batch, frame, range);
            }
            offset += length;
        }
        self.partial_record.clear();
        self.partial_record
            .extend_from_slice(&batch.bytes[offset..filled]);
        match outcome {
            Ok(false) if matches!(self.container, Container::Unknown) => {
                Err(FormatError::NotACapture.into())
            }
            Ok(false) if offset < filled => Err(ReadError::CutOff),
            outcome => outcome,
        }
    }
}
