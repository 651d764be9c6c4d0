//! Times the coordinator's share of a recovery among thousands of agents, on loopback without TLS: from one agent's
//! death until every other has been given the next round. The agents have no workers: they report a
//! failed collective at once.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_rendezvous::{
    Coordinator, Failure, FailureKind, Flags, HEARTBEATS_PER_TIMEOUT, Hello, Host, Identity, Offer, Order, Outcome,
    Report, Round, Settings, Store, Work,
    client::{Client, Endpoint},
    server::{self, CoordinatorLocation},
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    time::{interval, sleep},
};

const LOSSES: usize = 5;

type Error = Box<dyn std::error::Error + Send + Sync>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let size: u32 = std::env::args().nth(1).map_or(Ok(4096), |size| size.parse())?;
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let endpoint = Arc::new(Endpoint { address, job: "crowd".into(), token: "none".into(), authority: None });
    std::thread::spawn(move || coordinate(listener));

    let (seated, mut seatings) = mpsc::unbounded_channel();
    let mut agents = Vec::new();
    let collectives = watch::Sender::new(());
    for index in 0..size {
        let client = Client::connect(&endpoint).await?;
        agents.push(tokio::spawn(agent(client, (index, size), seated.clone(), collectives.subscribe())));
    }
    let mut times = Vec::new();
    let mut began = Instant::now();
    for loss in 0..=LOSSES {
        for _ in &agents {
            assert_eq!(seatings.recv().await, Some((Round(loss as u64 + 1), agents.len() as u32)));
        }
        times.push(began.elapsed());
        sleep(Duration::from_millis(2300)).await;
        began = Instant::now();
        agents.swap_remove(0).abort();
        collectives.send_replace(());
    }
    let times = &mut times[1..];
    times.sort();
    println!("{size} agents: {:.0?} ({:.0?} to {:.0?})", times[LOSSES / 2], times[0], times[LOSSES - 1]);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn coordinate(listener: std::net::TcpListener) -> Result<(), Error> {
    listener.set_nonblocking(true)?;
    let settings = Settings { last_call: Duration::from_secs(600), ..Settings::default() };
    let host = Host::spawn(Coordinator::open(settings, Instant::now()));
    let directory = ("crowd".to_owned(), CoordinatorLocation::Here { host, token: "none".into() });
    Ok(server::serve(TcpListener::from_std(listener)?, None, Arc::new(directory)).await?)
}

async fn agent(
    mut client: Client,
    (index, size): (u32, u32),
    seated: mpsc::UnboundedSender<(Round, u32)>,
    mut collective_fails: watch::Receiver<()>,
) -> Result<(), Error> {
    let address = ([127, 0, 0, 1], 1).into();
    let offer = Some(Offer { store: Store { address, served: true, shards_port: 1 }, beacon: address });
    let flags = Flags { min_pods: Some(1), max_pods: Some(size), ..Flags::default() };
    let pod = format!("crowd-edljob-worker-{index}").as_str().into();
    let identity = Identity { pod, instance: 0, launch: 0, processes: 8, flags, notes: Vec::new(), hardware: None };
    let mut report = Report { offer, ..Report::default() };
    client.send_hello(&Hello { identity, report: report.clone() }).await?;

    let mut beats = interval(Settings::default().heartbeat_timeout / HEARTBEATS_PER_TIMEOUT);
    loop {
        tokio::select! {
            _ = beats.tick() => {}
            _ = collective_fails.changed() => if let Some(work) = &mut report.work {
                let echo = Failure { kind: FailureKind::PeerFailed, last_lines: "x".repeat(1000), ..Failure::default() };
                work.outcome = Some(Outcome::Failed(echo));
                work.ended = true;
                report.offer = offer;
            },
            directive = client.receive() => match directive?.order {
                Order::Round { assignment, .. } if report.work.as_ref().map(|it| it.assignment) != Some(assignment) => {
                    seated.send((assignment.round, assignment.seats))?;
                    report.work = Some(Work::new(assignment));
                    report.offer = None;
                }
                _ => continue,
            },
        }
        client.report(&report).await?;
    }
}
