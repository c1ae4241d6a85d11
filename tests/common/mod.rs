//! The binary as a child process that can reach nothing but a stand-in on loopback.

#![allow(dead_code, reason = "each test crate uses a part of this module")]

pub mod canned;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_sfn-activity-worker");

/// `program` with a clean environment, dummy credentials and an endpoint that nothing serves.
pub fn isolated(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", env!("PATH")).current_dir(env!("CARGO_MANIFEST_DIR")).envs([
        ("AWS_ACCESS_KEY_ID", "local"),
        ("AWS_SECRET_ACCESS_KEY", "local"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:0"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_CONFIG_FILE", "/dev/null"),
    ]);
    command
}

pub fn binary(arguments: &[&str]) -> Command {
    let mut command = isolated(BINARY);
    command.args(arguments);
    command
}

/// A child that is killed if its test ends first.
pub struct Process(pub Option<Child>);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    pub fn finish(mut self) -> Finished {
        let Output { status, stdout, stderr } = self.0.take().unwrap().wait_with_output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Finished { code: status.code(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = (child.kill(), child.wait());
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn summary(&self) -> Value {
        let last = self.stdout.lines().last().unwrap_or_default();
        serde_json::from_str(last).unwrap_or_else(|_| panic!("no summary in {self:?}"))
    }

    #[track_caller]
    pub fn assert_prints(&self, parts: &[&str]) {
        assert!(self.code == Some(0) && parts.iter().all(|part| self.stdout.contains(part)), "{parts:?} in {self:?}");
    }

    #[track_caller]
    pub fn assert_fails(&self, parts: &[&str]) {
        assert!(self.code == Some(1) && parts.iter().all(|part| self.stderr.contains(part)), "{parts:?} in {self:?}");
    }
}

pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Finished {
    let mut process = Process::start(command);
    // A command may refuse its input before it has read all of it.
    let _ = process.child().stdin.take().unwrap().write_all(input.as_ref());
    process.finish()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(45), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A running `local`, and the settings that it printed.
pub struct Local {
    pub settings: BTreeMap<String, String>,
    _process: Process,
}

impl Local {
    pub fn start(arguments: &[&str]) -> Self {
        let mut process = Process::start(binary(&["local", "--port", "0"]).args(arguments));
        let mut settings = BTreeMap::new();
        let mut lines = BufReader::new(process.child().stdout.as_mut().unwrap()).lines();
        while !settings.contains_key("STATE_MACHINE_ARN") {
            let line = lines.next().unwrap().unwrap();
            let (name, value) = line.split_once('=').unwrap();
            settings.insert(name.to_owned(), value.to_owned());
        }
        Self { settings, _process: process }
    }

    /// The binary, set up for this stand-in and quick to go idle. It has a table only if it needs one for jobs.
    pub fn worker(&self, arguments: &[&str]) -> Command {
        let mut command = binary(arguments);
        command.envs(&self.settings).env("WORKER_POLL_SECONDS", "0.3");
        if !self.settings.contains_key("WORKER_STATE_MACHINE") {
            command.env_remove("WORKER_TABLE");
        }
        command
    }

    pub fn call(&self, operation: &str, request: Value) -> Value {
        call(&self.settings["AWS_ENDPOINT_URL"], operation, request)
    }

    pub fn start_execution(&self, input: Value) -> Value {
        let request = json!({"stateMachineArn": self.settings["STATE_MACHINE_ARN"], "input": input.to_string()});
        json!({"executionArn": self.call("StartExecution", request)["executionArn"]})
    }

    pub fn describe(&self, execution: &Value) -> Value {
        self.call("DescribeExecution", execution.clone())
    }

    pub fn history(&self, execution: &Value) -> String {
        self.call("GetExecutionHistory", execution.clone()).to_string()
    }
}

/// One operation of the Step Functions at `url`.
pub fn call(url: &str, operation: &str, request: Value) -> Value {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let (body, mut reply) = (request.to_string(), String::new());
    let head = format!("POST / HTTP/1.0\r\nx-amz-target: AWSStepFunctions.{operation}");
    write!(stream, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// A `WORKER_COMMAND` that runs this shell script.
pub fn shell(script: &str) -> String {
    format!("sh -c {}", shlex::try_quote(script).unwrap())
}

/// A zombie, which waits only for init to notice it, doesn't count.
pub fn is_running(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|state| *state != b'Z')
}
