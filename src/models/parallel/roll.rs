//! The ranks meet over TCP, and stay connected to learn when one has gone. NCCL would wait for it for ever.
//!
//! Every other rank talks to rank 0, which passes on what it hears. A message is two numbers: in a greeting the
//! rank and the world size, and later a rank that has gone and how many sums it finished.

use crate::error::{Error, Result, ensure, fail};
use crate::lock::locked;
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

pub struct Roll {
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

fn greeting_of(mut stream: &TcpStream) -> io::Result<Option<[u64; 2]>> {
    let mut start = [0; GREETING.len()];
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(GREETING_TIME))?;
    stream.read_exact(&mut start)?;
    (start == *GREETING).then(|| receive(stream)).transpose()
}

/// Rank 0's side.
fn gather(address: SocketAddr, count: u64, deadline: Instant) -> Result<Vec<(u64, TcpStream)>> {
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
        let Ok(Some([rank, theirs])) = greeting_of(&stream) else { continue };
        ensure!(
            theirs == count,
            "rank {rank} has a world size of {theirs}: expected {count}, as rank 0"
        );
        ensure!(peers.iter().all(|peer| peer.0 != rank), "two processes are rank {rank}");
        peers.push((rank, stream));
    }
    Ok(peers)
}

fn call(address: SocketAddr, greeting: [u64; 2], deadline: Instant) -> io::Result<TcpStream> {
    loop {
        match TcpStream::connect_timeout(&address, GREETING_TIME) {
            Ok(mut stream) => {
                stream.write_all(GREETING)?;
                return send(&stream, greeting).map(|()| stream);
            }
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

impl Roll {
    /// Waits until all have come. Each leaves with rank 0's `ticket`.
    pub fn meet(
        address: SocketAddr,
        [rank, count]: [u64; 2],
        ticket: &mut [u8],
        patience: Duration,
    ) -> Result<Arc<Self>> {
        ensure!(rank < count, "rank {rank}: expected one below the world size of {count}");
        let deadline = Instant::now() + patience;
        let peers = match rank {
            0 => gather(address, count, deadline)?,
            _ => {
                let failure = |error| Error::new(format!("rank 0 is not at {address}: {error}"));
                vec![(0, call(address, [rank, count], deadline).map_err(failure)?)]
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
        let roll = Arc::new(Self { rank, peers, departure: Mutex::default() });
        for index in 0..roll.peers.len() {
            let roll = roll.clone();
            std::thread::spawn(move || roll.listen(index));
        }
        let beating = roll.clone();
        std::thread::spawn(move || {
            while beating.tell(HEARTBEAT) > 0 {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok(roll)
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

    fn meeting(greetings: &[[u64; 2]]) -> Vec<Result<Arc<Roll>>> {
        let address = free_address();
        let attend = |&greeting: &[u64; 2]| {
            std::thread::spawn(move || {
                let mut ticket = [7 + greeting[0] as u8; 128];
                Roll::meet(address, greeting, &mut ticket, PATIENCE)
                    .inspect(|_| assert_eq!(ticket, [7; 128]))
            })
        };
        let threads: Vec<_> = greetings.iter().map(attend).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    fn three() -> Vec<Arc<Roll>> {
        meeting(&[[0, 3], [1, 3], [2, 3]]).into_iter().map(Result::unwrap).collect()
    }

    fn failure(roll: &Roll, sums: u64) -> String {
        let attempt = |_| {
            std::thread::sleep(PAUSE);
            roll.check(sums).err()
        };
        (0..3000).find_map(attempt).expect("no rank was missed").to_string()
    }

    #[test]
    fn a_rank_that_dies_fails_all_others() {
        for dying in 0..3 {
            let rolls = three();
            assert!(rolls.iter().all(|roll| roll.check(9).is_ok()));
            // Its own threads would otherwise live to tell of what they see.
            let _stopped = locked(&rolls[dying].departure);
            rolls[dying].peers.iter().for_each(|peer| peer.1.shutdown(Shutdown::Both).unwrap());
            for other in (0..3).filter(|&other| other != dying) {
                assert_eq!(failure(&rolls[other], 0), format!("rank {dying} has died"));
            }
        }
    }

    #[test]
    fn a_rank_that_leaves_fails_only_later_sums() {
        for leaving in 0..3 {
            let rolls = three();
            rolls[leaving].leave(5);
            for other in (0..3).filter(|&other| other != leaving) {
                assert!(failure(&rolls[other], 6).starts_with(&format!("rank {leaving} has left")));
                assert!(rolls[other].check(5).is_ok());
            }
        }
    }

    #[test]
    fn a_meeting_that_cannot_work_fails_for_everyone() {
        for (greetings, words) in [
            (&[[0, 2], [1, 3]][..], "world size of 3"),
            (&[[0, 3], [1, 3], [1, 3]], "two processes"),
        ] {
            let errors: Vec<_> = meeting(greetings)
                .into_iter()
                .map(|roll| roll.err().unwrap().to_string())
                .collect();
            assert!(errors[0].contains(words), "{errors:?}");
        }
        for (rank, words) in
            [(0, "rank 1 did not come"), (1, "rank 0 is not at"), (2, "below the world size")]
        {
            let error = Roll::meet(free_address(), [rank, 2], &mut [], PAUSE).err().unwrap();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
