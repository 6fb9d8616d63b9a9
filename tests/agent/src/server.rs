//! `serve PORT`: the same agent, behind a WebSocket at `/acp`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::{env, thread};

use tungstenite::handshake::server::{ErrorResponse, Request, Response};
use tungstenite::http::StatusCode;
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

pub(crate) fn serve(port: u16) -> Result<(), Box<dyn std::error::Error>> {
    let listener = TcpListener::bind(("127.0.0.1", port))?;
    println!("listening");
    let check = |request: &Request, response: Response| match request.uri().path() {
        "/acp" => Ok(response),
        _ => {
            let mut refusal = ErrorResponse::new(None);
            *refusal.status_mut() = StatusCode::NOT_FOUND;
            Err(refusal)
        }
    };
    let accepted = listener
        .incoming()
        .flatten()
        .find_map(|stream| tungstenite::accept_hdr(stream, check).ok());
    let mut reading = accepted.ok_or("nobody came")?;
    let mut writing =
        WebSocket::from_raw_socket(reading.get_ref().try_clone()?, Role::Server, None);

    let mut agent =
        Command::new(env::current_exe()?).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut stdin, stdout) =
        agent.stdin.take().zip(agent.stdout.take()).ok_or("they are piped")?;
    thread::spawn(move || {
        while reading.read().is_ok_and(|message| writeln!(stdin, "{message}").is_ok()) {}
    });
    for line in BufReader::new(stdout).lines() {
        // A message of a WebSocket may have several lines.
        writing.send(Message::text(line?.replacen('{', "{\n", 1)))?;
    }
    std::process::exit(agent.wait()?.code().unwrap_or(1))
}
