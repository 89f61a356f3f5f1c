//! Replaces `shared.rs` on 32-bit targets, where the `vm-memory` crate does not build. Every
//! interface is then captured through libpcap.

use anyhow::{Result, bail};

use super::live::{BatchSender, Source};

/// Cannot be constructed on this target.
pub enum SharedCapture {}

impl SharedCapture {
    pub const IS_SUPPORTED: bool = false;

    pub fn open(_settings: &Source, _sender: BatchSender) -> Result<Self> {
        bail!("the shared capture ring needs a 64-bit target")
    }

    pub fn supports(&self, _source: &Source) -> bool {
        match *self {}
    }

    pub fn set_sources(&mut self, _sources: &[Source]) -> Result<bool> {
        match *self {}
    }

    pub fn is_running(&self) -> bool {
        match *self {}
    }
}
