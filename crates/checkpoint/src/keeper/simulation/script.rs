//! The workers of one round, which speak to their keepers as `python/flexor/checkpoint/checkpointer.py` does.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::{fs::FileExt, net::SocketAddr},
    },
    time::Duration,
};

use futures::future::try_join_all;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::sleep,
};

use crate::keeper::{wire, worker_protocol::PROTOCOL};

pub const PART_BYTES: u64 = 256;

/// What a script would raise.
pub type Outcome<T> = Result<T, String>;

/// What a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    pub job: u64,
    pub step: u64,
}

pub struct Script {
    ranks: Vec<Rank>,
    /// The stamp of the last save.
    last: Option<u64>,
    owns_path: bool,
}

/// What the ranks agree on before a save.
pub struct Turn {
    stamp: Value,
    pins: Value,
    /// The last snapshot, if every part of it is kept.
    pub whole: Option<u64>,
}

struct Rank {
    number: u64,
    socket: UnixStream,
}

impl Script {
    /// Starts one rank at each of `keepers`.
    pub async fn start(keepers: &[SocketAddr], path: &str, settings: &Value) -> Outcome<Self> {
        let mut ranks = Vec::from_iter((0..).zip(keepers).map(|(number, keeper)| Rank::connect(number, keeper)));
        let hello = |rank| json!({"version": PROTOCOL, "path": path, "options": {}, "rank": rank});
        let welcomes = try_join_all(ranks.iter_mut().map(|rank| rank.ask(hello(rank.number)))).await?;
        let mut members = Vec::from_iter(welcomes.iter().map(|welcome| &welcome["member"]));
        members.dedup_by_key(|member| member["address"].clone());
        let epoch = welcomes.iter().filter_map(|welcome| welcome["clock"].as_u64()).max();

        let mut script = Self { ranks, last: None, owns_path: false };
        let join = json!({
            "request": "join", "members": members, "epoch": epoch, "parts": keepers.len(), "settings": settings,
            "will_save": true,
        });
        script.ask_each(join).await?;
        script.own_path(true).await?;
        Ok(script)
    }

    /// Every rank reads every part, and checks that they are of one save.
    pub async fn load(&mut self) -> Outcome<Option<State>> {
        let found = self.ranks[0].ask(json!({"request": "find"})).await?;
        let Some(origin) = found["origins"].get(0) else { return Ok(None) };
        let selected = self.ask_each(json!({"request": "select", "origin": origin})).await?;
        let mut states = Vec::new();
        for part in 0..selected[0]["parts"].as_u64().unwrap() {
            for bytes in try_join_all(self.ranks.iter_mut().map(|rank| rank.read(part))).await? {
                let state = State::of(&bytes);
                assert_eq!(bytes, state.part(part), "part {part} is another rank's, or is torn");
                states.push(state);
            }
        }
        states.dedup();
        assert_eq!(states.len(), 1, "a snapshot is spliced from {states:?}");
        assert_eq!(origin["step"], states[0].step);
        self.ask_each(json!({"request": "resumed"})).await?;
        self.ask_each(json!({"request": "prepare", "bytes": PART_BYTES})).await?;
        Ok(Some(states[0]))
    }

    /// Waits until every rank's last part is checked and replicated, or is known not to be.
    pub async fn settle(&mut self) -> Outcome<Turn> {
        loop {
            let replies = self.ask_each(json!({"request": "settle", "max_wait_ms": 50})).await?;
            if replies.iter().all(|reply| reply["settled"] == true) {
                let whole = self.last.filter(|_| replies.iter().all(|reply| reply["ok"] == true));
                return Ok(Turn { stamp: replies[0]["stamp"].clone(), pins: replies[0]["pins"].clone(), whole });
            }
        }
    }

    pub async fn save(&mut self, turn: Turn, state: State, persist: bool) -> Outcome<()> {
        if !self.owns_path {
            self.own_path(false).await?;
        }
        self.last = turn.stamp.as_u64();
        let reserve = json!({
            "request": "reserve", "stamp": turn.stamp, "step": state.step, "persist": persist, "whole": turn.whole,
            "pins": turn.pins, "bytes": PART_BYTES, "is_common": false,
        });
        try_join_all(self.ranks.iter_mut().map(|rank| rank.save(reserve.clone(), state, persist))).await.map(drop)
    }

    /// Waits for the persists that were asked for.
    pub async fn wait(&mut self) -> Outcome<()> {
        while self.ranks[0].ask(json!({"request": "wait", "max_wait_ms": 500})).await?["reply"] == "pending" {}
        Ok(())
    }

    async fn own_path(&mut self, is_at_start: bool) -> Outcome<()> {
        let reply = self.ranks[0].ask(json!({"request": "own", "is_at_start": is_at_start})).await?;
        self.owns_path = reply["reply"] == "done";
        Ok(())
    }

    async fn ask_each(&mut self, request: Value) -> Outcome<Vec<Value>> {
        try_join_all(self.ranks.iter_mut().map(|rank| rank.ask(request.clone()))).await
    }
}

impl State {
    /// A part with no tensors. The state is at its end.
    fn part(self, rank: u64) -> Vec<u8> {
        let ours = json!({"version": 1, "pieces": {}, "aliases": {}, "files": {}});
        let header = json!({"__metadata__": {"flexor": ours.to_string()}}).to_string();
        let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        bytes.resize(PART_BYTES as usize - 24, 0);
        bytes.extend([self.job, self.step, rank].map(u64::to_le_bytes).as_flattened());
        bytes
    }

    fn of(part: &[u8]) -> Self {
        let ([.., job, step, _], _) = part.as_chunks() else { panic!("a part is cut short") };
        Self { job: u64::from_le_bytes(*job), step: u64::from_le_bytes(*step) }
    }
}

impl Rank {
    fn connect(number: u64, keeper: &SocketAddr) -> Self {
        let socket = std::os::unix::net::UnixStream::connect_addr(keeper).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { number, socket: UnixStream::from_std(socket).unwrap() }
    }

    async fn save(&mut self, reserve: Value, state: State, persist: bool) -> Outcome<()> {
        let part = state.part(self.number);
        match self.ask_for_memory(reserve).await? {
            (_, Some(slot)) => {
                slot.write_all_at(&part, 0).unwrap();
                self.ask(json!({"request": "seal"})).await?;
            }
            (reply, None) if reply["reply"] == "skip" => {}
            (_, None) => loop {
                wire::send(&mut self.socket, &json!({"request": "stream", "may_retry": persist}))
                    .await
                    .map_err(text)?;
                self.socket.write_all(&part).await.map_err(text)?;
                if self.reply().await?["reply"] != "pending" {
                    break;
                }
                sleep(Duration::from_secs(1)).await;
            },
        }
        Ok(())
    }

    /// Even ranks have the keeper make a mirror of what it does not hold, and odd ones have it sent.
    async fn read(&mut self, part: u64) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; PART_BYTES as usize];
        let wants_mirror = self.number.is_multiple_of(2);
        let request =
            |it| json!({"request": it, "rank": part, "ranges": [[0, PART_BYTES]], "wants_mirror": wants_mirror});
        match self.ask_for_memory(request("map")).await? {
            (_, Some(memory)) => memory.read_exact_at(&mut bytes, 0).unwrap(),
            (_, None) => {
                self.ask(request("read")).await?;
                assert_eq!(self.reply().await?["bytes"], PART_BYTES);
                self.socket.read_exact(&mut bytes).await.map_err(text)?;
            }
        }
        Ok(bytes)
    }

    async fn ask(&mut self, request: Value) -> Outcome<Value> {
        Ok(self.ask_for_memory(request).await?.0)
    }

    async fn ask_for_memory(&mut self, request: Value) -> Outcome<(Value, Option<File>)> {
        wire::send(&mut self.socket, &request).await.map_err(text)?;
        let reply = self.reply().await?;
        if reply["reply"] != "memory" {
            return Ok((reply, None));
        }
        let socket = self.socket.as_raw_fd();
        let file = self.socket.async_io(Interest::READABLE, || receive_file(socket)).await.map_err(text)?;
        Ok((reply, Some(file)))
    }

    async fn reply(&mut self) -> Outcome<Value> {
        let reply: Value = wire::receive(&mut self.socket).await.map_err(text)?;
        reply["message"].as_str().map(String::from).map_or(Ok(reply), Err)
    }
}

fn receive_file(socket: RawFd) -> io::Result<File> {
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    let mut space = nix::cmsg_space!(RawFd);
    match recvmsg::<()>(socket, &mut data, Some(&mut space), MsgFlags::empty())?.cmsgs()?.next() {
        // SAFETY: the kernel has just made this descriptor, and nothing else knows of it.
        Some(ControlMessageOwned::ScmRights(files)) => Ok(unsafe { File::from_raw_fd(files[0]) }),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

fn text(error: io::Error) -> String {
    error.to_string()
}
