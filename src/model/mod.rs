//! Mathematical models, independent of packets and devices. Equation numbers refer to the papers
//! listed in `docs/trust.md`, which also explains each deviation from them.

pub mod bessel;
pub mod beta;
pub mod filter_bank;
pub mod gmm;
pub mod history;
pub mod opinion;
pub mod random_neural_network;
pub mod robit;
pub mod robust_stats;
pub mod volterra;
