//! Integration tests, with the binary, real clients and a real kernel.
//!
//! Those that need root or the public data are ignored by default; `make test-all` runs them.

mod alerts;
mod block_integrity;
mod captures;
mod commands;
mod console;
mod contract;
mod detection;
mod enforcement;
mod firewalls;
mod fleet;
mod home_week;
mod inventory;
mod live_capture;
mod mobile;
mod monitoring;
mod observations;
mod properties;
mod protocols;
mod public_data;
mod responses;
mod restriction_live;
mod restriction_rules;
mod sensors;
mod service;
mod site_changes;
mod state;
mod support;
mod trust_boundaries;
