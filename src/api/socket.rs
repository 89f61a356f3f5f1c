//! The control socket, which answers each line of JSON with a line of JSON. Only root and the
//! agent's group can open it.

use std::fs;
use std::io::{self, BufRead, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::access::find_user_name;
use super::{Handler, Reply, Request};
use crate::types::text::sanitize_text;

const MAX_REQUEST_BYTES: u64 = 4 << 20;
/// Longer than two runs of `nft` with the maximum `firewall.command-timeout`.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(150);

/// One line from a client.
#[derive(Serialize, Deserialize)]
struct Envelope<R> {
    /// The user behind `sudo`. It is accepted only from root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(flatten)]
    request: R,
}

/// Sends `request` to the agent that listens at `path`, and returns its reply.
pub fn send_request(path: &Path, request: &Request) -> Result<Reply> {
    let socket_path = path.display();
    let mut stream = UnixStream::connect(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("no permission to open {socket_path}; use sudo, or join the agent's group")
        }
        _ => {
            anyhow!("no agent answers at {socket_path}; start it, or name its socket with --socket")
        }
    })?;
    stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
    let user = std::env::var("SUDO_USER").ok();
    let request_line = serde_json::to_string(&Envelope { user, request })? + "\n";
    let mut reply_line = String::new();
    // The I/O error is not kept as the source, because the CLI treats a broken pipe as success.
    stream
        .write_all(request_line.as_bytes())
        .and_then(|()| io::BufReader::new(stream).read_line(&mut reply_line))
        .map_err(|error| anyhow!("no response from {socket_path}: {error}"))?;
    ensure!(
        !reply_line.is_empty(),
        "the agent closed {socket_path} without a response"
    );
    serde_json::from_str(&reply_line).with_context(|| {
        format!(
            "cannot parse the response from {socket_path}; the client's version is {}, check the agent's",
            env!("CARGO_PKG_VERSION")
        )
    })
}

/// Creates the socket at `path`, replacing a stale one.
pub fn bind_listener(path: &Path) -> Result<UnixListener> {
    ensure!(
        UnixStream::connect(path).is_err(),
        "another agent is listening at {}; stop it, or name another --socket",
        path.display()
    );
    create_socket(path).with_context(|| {
        format!(
            "cannot create the control socket {}; name another with --socket",
            path.display()
        )
    })
}

fn create_socket(path: &Path) -> io::Result<UnixListener> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    if fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    // The umask keeps other users out between `bind` and `set_permissions`.
    let previous_umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let result = UnixListener::bind(path);
    rustix::process::umask(previous_umask);
    let listener = result?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
    Ok(listener)
}

/// Serves one client until it disconnects or sends an oversized request.
pub async fn serve_connection(stream: tokio::net::UnixStream, handler: Arc<Handler>) -> Option<()> {
    let uid = stream.peer_cred().ok()?.uid();
    let peer_name = find_user_name(uid);
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut stream).take(MAX_REQUEST_BYTES);
        if limited.read_until(b'\n', &mut line).await.ok()? == 0 {
            return Some(());
        }
        let is_oversized = line.len() as u64 == MAX_REQUEST_BYTES;
        let reply = match serde_json::from_slice(&line) {
            _ if is_oversized => Reply::Error("the request is over the limit of 4 MiB".into()),
            Ok(Envelope { user, request }) => {
                let actor = match user {
                    Some(user) if uid == 0 => &sanitize_text(user.as_bytes()),
                    _ => &peer_name,
                };
                handler.handle_request(request, actor).await?
            }
            Err(error) => Reply::Error(format!("not a valid request: {error}")),
        };
        let reply_line = serde_json::to_string(&reply).ok()? + "\n";
        stream.write_all(reply_line.as_bytes()).await.ok()?;
        if is_oversized {
            return None;
        }
    }
}
