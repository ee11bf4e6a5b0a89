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
}

/// Serves the workplace's model on the branch `v2`, with the fault on requests that end in its text.
fn serve(place: &Workplace, fault: Arc<Mutex<(&'static str, Fault)>>) -> String {
    let mut files = contents(&place.path("dense"));
    files.extend(
        ["1_Pooling/config.json", "onnx/model.onnx"].map(|name| (name.into(), b"{}".into())),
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
                (head[0].split(' ').nth(1).unwrap(), *fault.lock().unwrap());
            let (status, body) = match (fault, path.split_once(&format!("/resolve/{COMMIT}/"))) {
                (Fault::Status(status), _) if path.ends_with(ending) => {
                    (status, b"try later".to_vec())
                }
                (Fault::Stall, _) if path.ends_with(ending) => {
                    stalled.push(stream);
                    continue;
                }
                (_, Some((_, name))) => (200, files[name].clone()),
                _ if path.ends_with("/revision/v2") => {
                    (200, json!({"sha": COMMIT}).to_string().into())
                }
                _ if path.contains("/tree/") => (200, listing.to_string().into()),
                _ => (404, Vec::new()),
            };
            let head = format!(
                "HTTP/1.1 {status} \r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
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
