//! The ranks meet over TCP, and stay connected to learn when one has gone. NCCL would wait for it for ever.
//!
//! Every other rank talks to rank 0, which passes on what it hears. A message is two numbers: in a greeting the
//! rank and the world size, and later a rank that has gone and how many sums it finished.

use crate::error::{Error, Result, ensure, fail};
use crate::lock::locked;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(20);
/// For a connection to say who it is.
const GREETING_TIME: Duration = Duration::from_secs(5);
/// A machine that loses its power closes no connection, so each rank says now and then that it lives.
const HEARTBEAT: [u64; 2] = [u64::MAX; 2];
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const GREETING: &[u8; 8] = b"c-sparse";

#[derive(Clone, Copy)]
struct Departure {
    rank: u64,
    /// `None` for a rank that died.
    sums: Option<u64>,
}

pub struct Heartbeat {
    rank: u64,
    peers: Vec<(u64, TcpStream)>,
    /// The one after the fewest sums.
    departure: Mutex<Option<Departure>>,
}

fn send(mut stream: &TcpStream, numbers: [u64; 2]) -> io::Result<()> {
    stream.write_all(numbers.map(u64::to_le_bytes).as_flattened())
}

fn receive(mut stream: &TcpStream) -> io::Result<[u64; 2]> {
    let mut bytes = [[0; 8]; 2];
    stream.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_le_bytes))
}

/// Proves that one side knows the secret, for one greeting and the random challenges of both sides.
fn proof(secret: &[u8], side: u8, numbers: [[u64; 2]; 3]) -> Hmac<Sha256> {
    let code = Hmac::<Sha256>::new_from_slice(secret).expect("a key may have any length");
    numbers
        .as_flattened()
        .iter()
        .fold(code.chain_update([side]), |code, number| code.chain_update(number.to_le_bytes()))
}

/// Both sides prove the secret, the caller first. `side` is 0 for rank 0.
fn authenticate(
    mut stream: &TcpStream,
    secret: &[u8],
    side: u8,
    greeting: [u64; 2],
) -> io::Result<()> {
    let own = rand::random();
    let other = send(stream, own).and_then(|()| receive(stream))?;
    let numbers = if side == 0 { [greeting, own, other] } else { [greeting, other, own] };
    for prover in [1, 0] {
        let (code, mut theirs) = (proof(secret, prover, numbers), [0; 32]);
        if prover == side {
            stream.write_all(&code.finalize().into_bytes())?;
        } else if stream.read_exact(&mut theirs).is_err() || code.verify_slice(&theirs).is_err() {
            return Err(io::Error::other("expected the same CANDLE_SPARSE_SECRET in all ranks"));
        }
    }
    Ok(())
}

fn greeting_of(mut stream: &TcpStream, secret: &[u8]) -> io::Result<Option<[u64; 2]>> {
    let mut start = [0; GREETING.len()];
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(GREETING_TIME))?;
    stream.read_exact(&mut start)?;
    let greeting = (start == *GREETING).then(|| receive(stream)).transpose()?;
    greeting
        .map(|greeting| authenticate(stream, secret, 0, greeting).map(|()| greeting))
        .transpose()
}

/// Rank 0's side.
fn gather(
    address: SocketAddr,
    secret: &[u8],
    count: u64,
    deadline: Instant,
) -> Result<Vec<(u64, TcpStream)>> {
    let failure = |error| Error::new(format!("rank 0 cannot listen at {address}: {error}"));
    let (listener, mut peers) =
        (TcpListener::bind(address).map_err(failure)?, Vec::<(u64, TcpStream)>::new());
    listener.set_nonblocking(true).map_err(failure)?;
    while let Some(missing) = (1..count).find(|rank| peers.iter().all(|peer| peer.0 != *rank)) {
        ensure!(Instant::now() < deadline, "rank {missing} did not come to {address} in time");
        let Ok((stream, _)) = listener.accept() else {
            std::thread::sleep(PAUSE);
            continue;
        };
        // Whatever else connects is no rank.
        let Ok(Some([rank, theirs])) = greeting_of(&stream, secret) else { continue };
        ensure!(
            theirs == count,
            "rank {rank} has a world size of {theirs}: expected {count}, as rank 0"
        );
        ensure!(peers.iter().all(|peer| peer.0 != rank), "two processes are rank {rank}");
        peers.push((rank, stream));
    }
    Ok(peers)
}

fn call(
    address: SocketAddr,
    secret: &[u8],
    greeting: [u64; 2],
    deadline: Instant,
) -> io::Result<TcpStream> {
    loop {
        match TcpStream::connect_timeout(&address, GREETING_TIME) {
            Ok(mut stream) => {
                stream.write_all(GREETING)?;
                stream.set_read_timeout(Some(LONGEST_SILENCE))?;
                send(&stream, greeting)?;
                return authenticate(&stream, secret, 1, greeting).map(|()| stream);
            }
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

impl Heartbeat {
    /// Waits until all have come. Each leaves with rank 0's `ticket`.
    pub fn meet(
        (address, secret): (SocketAddr, &[u8]),
        [rank, count]: [u64; 2],
        ticket: &mut [u8],
        patience: Duration,
    ) -> Result<Arc<Self>> {
        ensure!(rank < count, "rank {rank}: expected one below the world size of {count}");
        ensure!(
            address.ip().is_loopback() || secret.len() >= 16,
            "ranks at {address}, which other machines may reach: expected the same CANDLE_SPARSE_SECRET of 16 bytes or more in each"
        );
        let deadline = Instant::now() + patience;
        let peers = match rank {
            0 => gather(address, secret, count, deadline)?,
            _ => {
                let failure = |error| Error::new(format!("rank 0 is not at {address}: {error}"));
                vec![(0, call(address, secret, [rank, count], deadline).map_err(failure)?)]
            }
        };
        for (other, stream) in &peers {
            let mut exchange = |mut stream: &TcpStream| {
                stream.set_read_timeout(Some(patience))?;
                if rank == 0 {
                    stream.write_all(ticket)?
                } else {
                    stream.read_exact(ticket)?
                }
                stream.set_read_timeout(Some(LONGEST_SILENCE))
            };
            exchange(stream).map_err(|error| {
                Error::new(format!("rank {other} left the meeting at {address}: {error}"))
            })?;
        }
        let heartbeat = Arc::new(Self { rank, peers, departure: Mutex::default() });
        for index in 0..heartbeat.peers.len() {
            let heartbeat = heartbeat.clone();
            std::thread::spawn(move || heartbeat.listen(index));
        }
        let beating = heartbeat.clone();
        std::thread::spawn(move || {
            while beating.tell(HEARTBEAT) > 0 {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok(heartbeat)
    }

    /// Returns how many peers it reached. One that cannot be told has gone itself.
    fn tell(&self, message: [u64; 2]) -> usize {
        self.peers.iter().filter(|(_, stream)| send(stream, message).is_ok()).count()
    }

    fn listen(&self, index: usize) {
        let (peer, stream) = &self.peers[index];
        while let Ok([rank, sums]) = receive(stream) {
            if [rank, sums] == HEARTBEAT {
                continue;
            }
            self.announce(Departure { rank, sums: sums.checked_sub(1) });
            if rank == *peer {
                return;
            }
        }
        self.announce(Departure { rank: *peer, sums: None });
    }

    fn announce(&self, news: Departure) {
        let mut known = locked(&self.departure);
        if known.is_none_or(|known| news.sums < known.sums) {
            *known = Some(news);
        }
        if self.rank == 0 || news.rank == self.rank {
            self.tell([news.rank, news.sums.map_or(0, |sums| sums + 1)]);
        }
    }

    /// Fails if a rank has gone without its part of the first `sums` sums.
    pub fn check(&self, sums: u64) -> Result<()> {
        match *locked(&self.departure) {
            Some(Departure { rank, sums: None }) => fail!("rank {rank} has died"),
            Some(Departure { rank, sums: Some(done) }) if done < sums => {
                fail!("rank {rank} has left before the others were done")
            }
            _ => Ok(()),
        }
    }

    /// Says goodbye, after finishing so many sums.
    pub fn leave(&self, sums: u64) {
        self.announce(Departure { rank: self.rank, sums: Some(sums) });
        self.peers.iter().for_each(|(_, stream)| drop(stream.shutdown(Shutdown::Both)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn free_address() -> SocketAddr {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
    }

    fn meeting(greetings: &[[u64; 2]]) -> Vec<Result<Arc<Heartbeat>>> {
        let address = free_address();
        let attend = |&greeting: &[u64; 2]| {
            std::thread::spawn(move || {
                let mut ticket = [7 + greeting[0] as u8; 128];
                Heartbeat::meet((address, b"shared"), greeting, &mut ticket, PATIENCE)
                    .inspect(|_| assert_eq!(ticket, [7; 128]))
            })
        };
        let threads: Vec<_> = greetings.iter().map(attend).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    fn three() -> Vec<Arc<Heartbeat>> {
        meeting(&[[0, 3], [1, 3], [2, 3]]).into_iter().map(Result::unwrap).collect()
    }

    fn failure(heartbeat: &Heartbeat, sums: u64) -> String {
        let attempt = |_| {
            std::thread::sleep(PAUSE);
            heartbeat.check(sums).err()
        };
        (0..3000).find_map(attempt).expect("no rank was missed").to_string()
    }

    #[test]
    fn a_rank_that_dies_fails_all_others() {
        for dying in 0..3 {
            let ranks = three();
            assert!(ranks.iter().all(|heartbeat| heartbeat.check(9).is_ok()));
            // Its own threads would otherwise live to tell of what they see.
            let _stopped = locked(&ranks[dying].departure);
            ranks[dying].peers.iter().for_each(|peer| peer.1.shutdown(Shutdown::Both).unwrap());
            for other in (0..3).filter(|&other| other != dying) {
                assert_eq!(failure(&ranks[other], 0), format!("rank {dying} has died"));
            }
        }
    }

    #[test]
    fn a_rank_that_leaves_fails_only_later_sums() {
        for leaving in 0..3 {
            let ranks = three();
            ranks[leaving].leave(5);
            for other in (0..3).filter(|&other| other != leaving) {
                assert!(failure(&ranks[other], 6).starts_with(&format!("rank {leaving} has left")));
                assert!(ranks[other].check(5).is_ok());
            }
        }
    }

    #[test]
    fn only_ranks_with_the_secret_get_the_ticket() {
        let address = free_address();
        let attend = move |secret: &[u8], rank, mut ticket: [u8; 1]| {
            Heartbeat::meet((address, secret), [rank, 2], &mut ticket, PATIENCE).map(|_| ticket)
        };
        let first = std::thread::spawn(move || attend(b"right", 0, [7]));
        assert!(attend(b"wrong", 1, [0]).unwrap_err().to_string().contains("CANDLE_SPARSE_SECRET"));
        assert_eq!(attend(b"right", 1, [0]).unwrap(), [7]);
        first.join().unwrap().unwrap();
        let open = Heartbeat::meet((([0, 0, 0, 0], 0).into(), b""), [0, 1], &mut [], PAUSE);
        assert!(open.err().unwrap().to_string().contains("CANDLE_SPARSE_SECRET"));
    }

    #[test]
    fn a_meeting_that_cannot_work_fails_for_everyone() {
        for (greetings, words) in [
            (&[[0, 2], [1, 3]][..], "world size of 3"),
            (&[[0, 3], [1, 3], [1, 3]], "two processes"),
        ] {
            let errors: Vec<_> = meeting(greetings)
                .into_iter()
                .map(|heartbeat| heartbeat.err().unwrap().to_string())
                .collect();
            assert!(errors[0].contains(words), "{errors:?}");
        }
        for (rank, words) in
            [(0, "rank 1 did not come"), (1, "rank 0 is not at"), (2, "below the world size")]
        {
            let error =
                Heartbeat::meet((free_address(), b""), [rank, 2], &mut [], PAUSE).err().unwrap();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
