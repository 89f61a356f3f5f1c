//! A network simulator that generates valid packets, and the evaluation of the engine against it.
//!
//! The engine receives only packets, never the ground-truth labels.

mod cell;
mod dialect;
mod evaluate;
mod firewall;
pub mod frames;
pub mod messages;
pub mod mobile;
mod network;
pub mod pfcp;
mod provider_selection;
mod recording;
mod scenario;
mod sensor;
mod signal_source;
mod simulation;
mod uplink;

pub use self::dialect::{Dialect, TemperatureUnit};
pub use self::evaluate::{Score, Trial, run_simulation};
pub use self::provider_selection::{Hostility, ProviderExperiment, RatingAttack, SelectionCounts};
pub use self::recording::Recording;
pub use self::scenario::{Plan, Scenario};
pub use self::simulation::{Label, Simulation, Truth};
