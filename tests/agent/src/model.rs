//! Calls to the model at `MODEL_URL`, over plain HTTP/1.1.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

/// `rest` is a path and a body. Gives `tell` the response as it arrives.
pub(crate) fn call(method: &str, rest: &str, tell: impl Fn(&str)) {
    let (path, body) = rest.split_once(' ').unwrap_or((rest, ""));
    let exchange = || {
        let (mut stream, request) = prepare(method, path, "close", body)?;
        // A refusal can come before all of the request has gone.
        stream.write_all(request.as_bytes()).ok();
        let mut buffer = [0; 16 * 1024];
        while let count @ 1.. = stream.read(&mut buffer)? {
            tell(&String::from_utf8_lossy(&buffer[..count]));
        }
        Ok(())
    };
    exchange().unwrap_or_else(|error: io::Error| tell(&format!("error: {error}")));
}

/// The median microseconds to the first byte, over one connection, for requests of about `size` bytes.
pub(crate) fn time(calls: u64, size: usize) -> io::Result<u128> {
    let message = format!(
        r#"{{"role":"user","content":[{{"type":"text","text":"{}"}}]}}"#,
        "word ".repeat(190)
    );
    let body = format!(r#"{{"model":"m","messages":[{}]}}"#, vec![message; size / 1000].join(","));
    let (mut stream, request) = prepare("POST", "/v1/messages", "keep-alive", &body)?;
    let mut times = Vec::new();
    for _ in 0..calls {
        let (start, mut response, mut buffer) = (Instant::now(), Vec::new(), [0; 4096]);
        stream.write_all(request.as_bytes())?;
        while !response.ends_with(b"0\r\n\r\n") {
            let count @ 1.. = stream.read(&mut buffer)? else {
                return Err(io::Error::other("the call was cut"));
            };
            times.extend(response.is_empty().then(|| start.elapsed().as_micros()));
            response.extend_from_slice(&buffer[..count]);
        }
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn prepare(
    method: &str,
    path: &str,
    connection: &str,
    body: &str,
) -> io::Result<(TcpStream, String)> {
    let url = std::env::var("MODEL_URL").unwrap_or_default();
    let (address, prefix) = url.trim_start_matches("http://").split_once('/').unwrap_or_default();
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    let request = format!(
        "{method} /{prefix}{path} HTTP/1.1\r\nhost: {address}\r\nconnection: {connection}\r\n\
         x-api-key: placeholder\r\nauthorization: Bearer mine\r\nanthropic-version: 1\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    );
    Ok((stream, request))
}

/// Sends each of the heads in `requests` once the one before has been answered.
pub(crate) fn raw(requests: &str) -> io::Result<String> {
    let proxy = std::env::var("HTTP_PROXY").unwrap_or_default();
    let (mut stream, mut answer, mut byte) =
        (TcpStream::connect(proxy.trim_start_matches("http://"))?, String::new(), [0]);
    for request in requests.split_inclusive("\r\n\r\n") {
        let start = answer.len();
        stream.write_all(request.as_bytes())?;
        while !answer[start..].ends_with("\r\n\r\n") && stream.read(&mut byte)? == 1 {
            answer.push(byte[0].into());
        }
        if !answer[start..].starts_with("HTTP/1.1 200") {
            break;
        }
    }
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}
