//! The agent's interface to operators: one [`Handler`] behind the Unix socket and HTTP.
//!
//! The handler runs on the I/O thread and reaches the engine thread through [`Call`]s. Each call
//! does a bounded amount of work there: the device table is read one slice at a time, and
//! filtering, sorting and rendering happen in the handler.

mod access;
mod call;
mod client_tasks;
mod device_filter;
mod event_requests;
mod guard;
mod handler;
pub mod http;
mod message;
mod offline;
mod pages;
pub mod socket;

pub use self::access::Access;
pub use self::call::{AgentStatus, Call, Decision, EngineClient, RemoteKey};
pub use self::client_tasks::ClientTasks;
pub use self::handler::Handler;
pub use self::message::{Confirmation, EventList, EventQuery, Login, Reply, Request, StatusQuery};
pub use self::offline::serve_replay;
