//! The agent's outputs: summaries, metrics, the console's pages, events and evidence.

pub mod console;
mod events;
mod metrics;
mod oui;
mod packet_buffer;
mod spreadsheet;
mod summary;

pub use self::console::Page;
pub use self::events::{EventLog, EventSink, Evidence, format_outcome};
pub use self::metrics::{Health, IgnoredCounts, Metrics};
pub use self::oui::Vendors;
pub use self::packet_buffer::PacketBuffer;
pub use self::spreadsheet::{escape_formula, write_devices_csv, write_events_csv};
pub use self::summary::{Devices, Inventory, Mode, SortKey, StateCounts, Summary};
