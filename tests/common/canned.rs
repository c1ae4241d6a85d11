//! A Step Functions on loopback that answers as its test says, and counts the calls.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

pub struct Canned {
    pub url: String,
    calls: Arc<Mutex<BTreeMap<String, usize>>>,
}

impl Canned {
    /// `answer` gets the operation and its request. A reply with a `__type` is an error.
    pub fn start(answer: impl Fn(&str, Value) -> Value + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let canned = Self { url: format!("http://{}", listener.local_addr().unwrap()), calls: Arc::default() };
        let calls = canned.calls.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some((operation, request)) = read_call(&stream) else { continue };
                *calls.lock().unwrap().entry(operation.clone()).or_default() += 1;
                let reply = answer(&operation, request);
                let (status, body) = (if reply["__type"].is_null() { 200 } else { 400 }, reply.to_string());
                let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", body.len());
                // The caller may have left.
                let _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
            }
        });
        canned
    }

    pub fn calls(&self, operation: &str) -> usize {
        self.calls.lock().unwrap().get(operation).copied().unwrap_or(0)
    }
}

fn read_call(stream: &TcpStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(stream);
    let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut body = vec![0; header("content-length: ")?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    Some((header("x-amz-target: AWSStepFunctions.")?.to_owned(), serde_json::from_slice(&body).ok()?))
}
