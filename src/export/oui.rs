//! Vendor names from the IEEE's OUI list, if the system has it (Debian's `ieee-data`).

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use memchr::{memmem, memrchr};

use crate::engine::DeviceView;
use crate::types::text::sanitize_text;

const LIST_PATHS: [&str; 2] = ["/usr/share/ieee-data/oui.txt", "/usr/share/hwdata/oui.txt"];
const LOCALLY_ADMINISTERED: u32 = 0x02_0000;
const OUI_DIGITS: usize = 6;
const MAX_LINE_BYTES: usize = 160;
const BLOCK_BYTES: usize = 64 << 10;
/// Separates an OUI from its vendor.
const MARKER: &[u8] = b"(base 16)";

/// Looks up vendors. The list is indexed on first use, and its megabytes of names stay on disk.
#[derive(Default)]
pub struct Vendors(Mutex<Option<OuiIndex>>);

#[derive(Default)]
struct OuiIndex {
    file: Option<File>,
    /// Each OUI and the file offset of its line, sorted.
    offsets: Vec<(u32, u32)>,
    cache: BTreeMap<u32, String>,
}

impl Vendors {
    /// Sets `device.vendor` if its MAC is globally administered and listed.
    pub fn fill_vendor(&self, device: &mut DeviceView) {
        if let Some(oui) = device.mac.as_deref().and_then(parse_global_oui) {
            let mut index = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            device.vendor = index.get_or_insert_with(OuiIndex::read).find_vendor(oui);
        }
    }
}

impl OuiIndex {
    fn read() -> Self {
        LIST_PATHS
            .iter()
            .find_map(|path| File::open(path).ok())
            .map(Self::from_file)
            .unwrap_or_default()
    }

    /// Searches blocks of whole lines for [`MARKER`], which only one line in six has.
    fn from_file(file: File) -> Self {
        let finder = memmem::Finder::new(MARKER);
        let mut block = vec![0; BLOCK_BYTES];
        let mut block_offset = 0;
        let mut offsets = Vec::new();
        while let Ok(length @ 1..) = file.read_at(&mut block, block_offset as u64) {
            let end = memrchr(b'\n', &block[..length]).map_or(length, |index| index + 1);
            for marker_start in finder.find_iter(&block[..end]) {
                let start = memrchr(b'\n', &block[..marker_start]).map_or(0, |index| index + 1);
                if let Some((oui, _)) = parse_line(&block[start..marker_start + MARKER.len()]) {
                    offsets.push((oui, (block_offset + start) as u32));
                }
            }
            block_offset += end;
        }
        offsets.sort_unstable();
        Self {
            file: Some(file),
            offsets,
            cache: BTreeMap::new(),
        }
    }

    fn find_vendor(&mut self, oui: u32) -> Option<String> {
        if !self.cache.contains_key(&oui) {
            let index = self
                .offsets
                .binary_search_by_key(&oui, |entry| entry.0)
                .ok()?;
            let (_, offset) = self.offsets[index];
            let mut buffer = [0; MAX_LINE_BYTES];
            let length = self
                .file
                .as_ref()?
                .read_at(&mut buffer, offset.into())
                .ok()?;
            let (_, name) = parse_line(buffer[..length].split(|&byte| byte == b'\n').next()?)?;
            self.cache.insert(oui, sanitize_text(name));
        }
        self.cache.get(&oui).cloned()
    }
}

/// Returns the OUI of a globally administered Ethernet MAC in its canonical spelling. This is much
/// faster than the parser of all spellings.
fn parse_global_oui(mac: &str) -> Option<u32> {
    if mac.len() != "00:00:00:00:00:00".len() {
        return None;
    }
    let digits = mac.chars().filter_map(|c| c.to_digit(16)).take(OUI_DIGITS);
    let oui = digits.fold(0, |oui, digit| oui << 4 | digit);
    (oui & LOCALLY_ADMINISTERED == 0).then_some(oui)
}

/// Parses a line such as `0050C2     (base 16)  A Company`.
fn parse_line(line: &[u8]) -> Option<(u32, &[u8])> {
    let (digits, rest) = line.split_at_checked(OUI_DIGITS)?;
    let name = rest.trim_ascii().strip_prefix(MARKER)?.trim_ascii();
    let oui = u32::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?;
    Some((oui, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn index_has_the_entries_of_every_block() {
        let entries = (0..5000).map(|oui| format!("{oui:06X}     (base 16)\t\tVendor {oui}"));
        let text = Vec::from_iter(entries).join("\r\n\t\t\t\tAn address\r\n");
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(text.as_bytes(), 0).unwrap();
        let mut index = OuiIndex::from_file(file);
        for oui in 0..5000 {
            assert_eq!(index.find_vendor(oui), Some(format!("Vendor {oui}")));
        }
        assert_eq!(index.find_vendor(5000), None);
    }

    #[test]
    fn only_global_ethernet_macs_have_an_oui() {
        assert_eq!(parse_global_oui("50:c7:bf:00:fc:a3"), Some(0x50_c7bf));
        assert_eq!(parse_global_oui("52:c7:bf:00:fc:a3"), None);
        assert_eq!(parse_global_oui("50:c7:bf:00:fc:a3:00:01"), None);
    }
}
