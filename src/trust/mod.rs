//! Maps findings to a score, and a score to a state.

mod ratings;
mod remote_reports;
mod reputation;
mod score_history;
mod state;

pub use self::ratings::{MAX_REPORTERS, Ratings};
pub use self::remote_reports::{RemoteAggregate, RemoteReports, Report};
pub use self::reputation::Reputation;
pub use self::score_history::ScoreHistory;
pub use self::state::{CheckEvidence, State, TrustParameters, TrustState};
