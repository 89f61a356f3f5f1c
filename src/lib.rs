//! Scores the trust of IoT devices from their traffic, and quarantines those that do harm.
//!
//! The modules from [`packet`] to [`engine`] do no I/O and read no clock. `docs/architecture.md` is
//! the map.

pub mod agent;
pub mod api;
pub mod capture;
pub mod check;
pub mod cli;
pub mod config;
pub mod device;
pub mod enforce;
pub mod engine;
pub mod export;
pub mod fleet;
pub mod flow;
pub mod model;
pub mod packet;
pub mod peers;
pub mod platform;
pub mod policy;
pub mod protocol;
pub mod simulate;
pub mod state;
pub mod trust;
pub mod types;
