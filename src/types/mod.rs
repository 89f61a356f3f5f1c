//! Types that every layer shares: addresses, time, device ids, ports and text.

pub mod address;
pub mod containment;
pub mod device_id;
pub mod duration;
pub mod endpoint;
pub mod event_severity;
pub mod finding_kind;
pub mod imsi;
pub mod ports;
pub(crate) mod prefetch;
pub mod record;
pub mod text;
pub mod time;
pub mod wildcard;
