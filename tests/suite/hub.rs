//! The command line against a hub of the test's own.

use crate::checkpoints::contents;
use crate::command::Workplace;
use crate::support::assert_error;
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

const COMMIT: &str = "cccccccccccccccccccccccccccccccccccccccc";

#[derive(Clone, Copy)]
enum Fault {
    None,
    Status(u16),
    Stall,
    /// Sends at most so many bytes of each answer.
    Cut(usize),
    /// Asks for a pause of so many seconds, once.
    Busy(u32),
}

/// Serves the workplace's model on the branch `v2`, with the fault on requests that hold its text.
fn serve(place: &Workplace, faults: Arc<Mutex<(&'static str, Fault)>>) -> String {
    let mut files = contents(&place.path("dense"));
    files.extend(
        ["1_Pooling/config.json", "onnx/model.onnx", "pytorch_model.bin", "consolidated.pth"]
            .map(|name| (name.into(), b"{}".into())),
    );
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let entry = |(at, (name, bytes)): (usize, (&String, &Vec<u8>))| json!({"type": "file", "path": name, "size": bytes.len(), "oid": format!("{at:040}")});
    let listing = json!(files.iter().enumerate().map(entry).collect::<Vec<_>>());
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (path, (ending, fault)) =
                (head[0].split(' ').nth(1).unwrap(), *faults.lock().unwrap());
            let (is_hit, mut more) = (path.contains(ending), String::new());
            let (mut status, mut body) =
                match (fault, path.split_once(&format!("/resolve/{COMMIT}/"))) {
                    (Fault::Status(status), _) if is_hit => (status, b"try later".to_vec()),
                    (Fault::Stall, _) if is_hit => {
                        stalled.push(stream);
                        continue;
                    }
                    (Fault::Busy(seconds), _) if is_hit => {
                        (faults.lock().unwrap().1, more) =
                            (Fault::None, format!("Retry-After: {seconds}\r\n"));
                        (429, Vec::new())
                    }
                    (_, Some((_, name))) => {
                        files.get(name).map_or((404, Vec::new()), |file| (200, file.clone()))
                    }
                    _ if path.ends_with("/revision/v2") => {
                        (200, json!({"sha": COMMIT}).to_string().into())
                    }
                    _ if path.contains("/tree/") => (200, listing.to_string().into()),
                    _ => (404, Vec::new()),
                };
            let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
            if header("authorization: Bearer ") == Some("expired") {
                status = 401;
            } else if let Some(range) = header("range: bytes=").filter(|_| status == 200) {
                let first = range.trim_end_matches('-').parse().unwrap();
                more =
                    format!("Content-Range: bytes {first}-{}/{}\r\n", body.len() - 1, body.len());
                (status, body) = (206, body.split_off(first));
            }
            let head = format!(
                "HTTP/1.1 {status} \r\n{more}Content-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            if let (Fault::Cut(most), true) = (fault, is_hit) {
                body.truncate(most);
            }
            drop(stream.write_all(&[head.as_bytes(), &body].concat()));
        }
    });
    address
}

#[test]
fn a_failing_hub_is_named_and_leaves_nothing_in_the_cache() {
    let (place, fault) = (Workplace::new("llama"), Arc::new(Mutex::new(("", Fault::None))));
    let address = serve(&place, fault.clone());
    let environment = [
        ("HF_HUB_OFFLINE", "0"),
        ("HF_ENDPOINT", &address),
        ("NO_PROXY", "127.0.0.1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "1"),
    ];
    let snapshot = place.path("cache/models--a--b/snapshots").join(COMMIT);
    for (kind, words) in [
        (Fault::Status(403), "403"),
        (Fault::Status(404), "404"),
        (Fault::Status(503), "503"),
        (Fault::Status(200), "9 bytes"),
        (Fault::Stall, "timed out"),
    ] {
        *fault.lock().unwrap() = ("tokenizer.json", kind);
        assert_error(place.run_with("inspect a/b@v2", &environment), &["tokenizer.json", words]);
        assert!(!snapshot.exists());
    }
    *fault.lock().unwrap() = ("", Fault::None);
    assert_error(place.run_with("inspect a/b", &environment), &["revision/main", "404"]);
    place.run_with("inspect a/b@v2", &environment).unwrap();
    assert!(snapshot.join("1_Pooling/config.json").exists() && !snapshot.join("onnx").exists());

    // As an earlier release may have left it.
    std::fs::write(snapshot.join("tokenizer.json"), "try later").unwrap();
    place.run_with("inspect a/b@v2", &environment).unwrap();
    assert_eq!(
        contents(&snapshot)["tokenizer.json"],
        contents(&place.path("dense"))["tokenizer.json"]
    );

    *fault.lock().unwrap() = ("v2", Fault::Status(429));
    let warning = place.stderr("inspect a/b@v2", &environment);
    assert!(warning.contains("429") && warning.contains(COMMIT), "{warning}");
}

#[test]
fn downloads_go_on_where_python_s_client_would() {
    for (ending, kind) in [
        ("model.safetensors", Fault::Cut(4000)),
        ("/tree/", Fault::Status(404)),
        ("config", Fault::Busy(1)),
    ] {
        let place = Workplace::new("llama");
        let address = serve(&place, Arc::new(Mutex::new((ending, kind))));
        let mut command =
            place.command("prune a/b@v2 --pattern 0.5 --method magnitude --output out");
        command.envs([
            ("HF_HUB_OFFLINE", "0"),
            ("HF_ENDPOINT", &address),
            ("NO_PROXY", "127.0.0.1"),
            ("HF_HOME", "~/own"),
        ]);
        command.envs([("HF_TOKEN", "expired"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]);
        let output =
            command.env("HOME", place.path("home")).env_remove("HF_HUB_CACHE").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let fetched = contents(&place.path("home/own/hub/models--a--b/snapshots").join(COMMIT));
        assert!(
            fetched["model.safetensors"] == contents(&place.path("dense"))["model.safetensors"]
        );
        assert!(
            !fetched.contains_key("pytorch_model.bin") && !fetched.contains_key("consolidated.pth")
        );
    }
}

#[test]
fn a_gate_and_a_long_pause_are_explained() {
    for (kind, words) in [(Fault::Status(401), "HF_TOKEN"), (Fault::Busy(9000), "9000 seconds")] {
        let place = Workplace::new("llama");
        let address = serve(&place, Arc::new(Mutex::new(("model.safetensors", kind))));
        let environment =
            [("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &address), ("NO_PROXY", "127.0.0.1")];
        assert_error(place.run_with("inspect a/b@v2", &environment), &[words]);
    }
}
