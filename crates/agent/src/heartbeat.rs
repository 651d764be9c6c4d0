//! The connection to the coordinator. It has a thread of its own, so that nothing else can delay a heartbeat.

use std::{
    env, fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use flexor_api::{defaults, env as variables};
use flexor_rendezvous::{
    Activity, BEATS_PER_TIMEOUT, Coordinator, Directive, Hello, Host, Identity, Report, Settings,
    client::{self, Client, Endpoint},
    server::{self, Whereabouts},
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{Error, Meeting, error::Context, network};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(400);
/// How long an agent that hosts the coordinator stays, once training has ended, for the others to hear of it.
const LINGER: Duration = Duration::from_secs(5);

/// The agent's end of the thread.
#[derive(Debug)]
pub struct Link {
    /// `None` once it is closed.
    reports: Option<watch::Sender<(Report, Instant)>>,
    events: mpsc::UnboundedReceiver<Event>,
    ended: oneshot::Receiver<()>,
}

#[derive(Debug)]
pub enum Event {
    /// The first directive on a connection, or a changed one.
    Directed(Box<Directive>),
    /// There is no connection, for this reason. It is being retried.
    Down(String),
}

/// Finds the coordinator before each attempt to connect.
#[derive(Debug)]
pub enum Locator {
    /// The files are read anew each time, because the kubelet updates them when the operator's address changes.
    Files { folder: PathBuf, job: String },
    /// Whoever can listen on `bind` hosts the coordinator. If it dies, another agent on that machine takes over.
    Peers { address: SocketAddr, bind: Option<SocketAddr>, job: String, settings: Box<Settings>, host: Option<Host> },
}

impl Link {
    pub fn start(locator: Locator, identity: Identity) -> Result<Self, Error> {
        let (reports, reported) = watch::channel((Report::default(), Instant::now()));
        let (directed, events) = mpsc::unbounded_channel();
        let (end, ended) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("start a thread")?;
        let line = Line { locator, identity, reports: reported, events: directed };
        let thread = std::thread::Builder::new().name("heartbeat".into());
        thread
            .spawn(move || {
                runtime.block_on(line.run());
                end.send(())
            })
            .context("start a thread")?;
        Ok(Self { reports: Some(reports), events, ended })
    }

    /// The next event. It is safe to cancel.
    pub async fn next(&mut self) -> Event {
        match self.events.recv().await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    /// Replaces the report. It is sent at once, unless the only news is more steps, which the next heartbeat carries.
    pub fn publish(&self, report: Report) {
        let Some(reports) = &self.reports else { return };
        reports.send_if_modified(|(old, at)| {
            *at = Instant::now();
            old.replace(report)
        });
    }

    /// Sends the last report, and hangs up.
    pub async fn close(&mut self) {
        if self.reports.take().is_some() {
            _ = timeout(LINGER, &mut self.ended).await;
        }
    }
}

impl Locator {
    /// The locator of a pod, and its own address.
    pub fn for_pod() -> Result<(Self, IpAddr), Error> {
        let variable = |name| env::var(name).map_err(io::Error::other).context(format!("read {name}"));
        let address =
            variable(variables::POD_IP)?.parse().map_err(io::Error::other).context("read the pod's address")?;
        let folder = variable(variables::CREDENTIALS_DIR)?.into();
        Ok((Self::Files { folder, job: variable(variables::JOB_UID)? }, address))
    }

    /// The locator of an agent off Kubernetes, and its own address.
    pub async fn for_meeting(meeting: &Meeting, job: &str) -> Result<(Self, IpAddr), Error> {
        // A scheduler may start this node before the first one has its name.
        let give_up = Instant::now() + meeting.join_timeout;
        let mut resolved = network::resolve(&meeting.host).await;
        if let Err(error) = &resolved {
            tracing::warn!("cannot resolve {}: {error}. Retrying; if there is no DNS, use an address", meeting.host);
        }
        while resolved.is_err() && Instant::now() < give_up {
            sleep(Duration::from_secs(1)).await;
            resolved = network::resolve(&meeting.host).await;
        }
        let host = resolved.context(format!("resolve {}", meeting.host))?;

        let only_here = network::is_loopback_name(&meeting.host);
        let own = match &meeting.local_address {
            Some(name) => network::resolve(name).await.context(format!("resolve --local-addr {name}"))?,
            None => network::own_address(&meeting.host).await?,
        };
        let bind = SocketAddr::new(if only_here { host } else { network::wildcard(host) }, meeting.port);
        let bind = (meeting.may_host && network::is_local(host)).then_some(bind);
        let (address, settings) = (SocketAddr::new(host, meeting.port), meeting.settings.clone().into());
        Ok((Self::Peers { address, bind, job: job.into(), settings, host: None }, own))
    }

    async fn locate(&mut self) -> io::Result<Endpoint> {
        match self {
            Self::Files { folder, job } => read_endpoint(folder, job),
            Self::Peers { address, bind, job, settings, host } => {
                if let (Some(bind), None) = (*bind, &host)
                    && let Ok(listener) = TcpListener::bind(bind).await
                {
                    address.set_port(listener.local_addr()?.port());
                    let hosted =
                        host.insert(Host::spawn(Coordinator::open(Settings::clone(settings), Instant::now().into())));
                    let directory = (job.clone(), Whereabouts::Here { host: hosted.clone(), token: "none".into() });
                    tokio::spawn(server::serve(listener, None, Arc::new(directory)));
                    tokio::spawn(narrate(hosted.clone()));
                }
                Ok(Endpoint { address: *address, job: job.clone(), token: "none".into(), authority: None })
            }
        }
    }
}

/// The secret that all pods of this one's job share.
pub fn token() -> Result<String, Error> {
    let folder = env::var_os(variables::CREDENTIALS_DIR).unwrap_or_default();
    fs::read_to_string(Path::new(&folder).join("token")).context("read the job's token")
}

/// The thread's end.
struct Line {
    locator: Locator,
    identity: Identity,
    reports: watch::Receiver<(Report, Instant)>,
    events: mpsc::UnboundedSender<Event>,
}

impl Line {
    async fn run(mut self) {
        let (mut pause, mut closing) = (Duration::ZERO, self.reports.clone());
        loop {
            let connected = tokio::select! {
                connected = self.connect(pause) => connected,
                _ = closing.wait_for(|_| false) => break,
            };
            let began = Instant::now();
            let Err(error) = (match connected {
                Ok(client) => self.converse(client).await,
                Err(error) => Err(error),
            }) else {
                break;
            };
            pause = if began.elapsed() > LONGEST_RETRY {
                Duration::ZERO
            } else {
                (pause * 2).clamp(FIRST_RETRY, LONGEST_RETRY)
            };
            _ = self.events.send(match error {
                client::Error::Version(why) => Event::Directed(Directive::refusal(why).into()),
                error => Event::Down(error.to_string()),
            });
        }

        if let Locator::Peers { host: Some(host), .. } = &self.locator {
            let mut news = host.news();
            let has_ended = || matches!(host.update(|it| it.view().activity), Activity::Trained | Activity::Failed(..));
            while has_ended() && host.connections() > 0 && news.changed().await.is_ok() {}
        }
    }

    async fn connect(&mut self, pause: Duration) -> Result<Client, client::Error> {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let endpoint = self.locator.locate().await?;
        let failed = |why: &dyn std::fmt::Display| client::Error::TurnedAway(format!("{}: {why}", endpoint.address));
        match timeout(CONNECT_TIMEOUT, Client::connect(&endpoint)).await {
            Ok(result @ (Ok(_) | Err(client::Error::Version(_)))) => result,
            Ok(Err(error)) => Err(failed(&error)),
            Err(_) => Err(failed(&"no answer")),
        }
    }

    /// Exchanges messages until the connection fails, or with `Ok` until the agent is done.
    async fn converse(&mut self, mut client: Client) -> Result<(), client::Error> {
        let silent = || io::Error::new(io::ErrorKind::TimedOut, "the coordinator has gone silent");
        client.greet(&Hello { identity: self.identity.clone(), report: self.report() }).await?;

        let (mut latest, mut patience) = (None, defaults::HEARTBEAT_TIMEOUT);
        let (mut heard, mut spoke) = (Instant::now(), Instant::now());
        loop {
            tokio::select! {
                biased;
                directive = client.receive() => {
                    let directive = directive?;
                    (heard, patience) = (Instant::now(), directive.heartbeat_timeout);
                    if latest.replace(directive.clone()).as_ref() != Some(&directive) {
                        _ = self.events.send(Event::Directed(directive.into()));
                    }
                    continue;
                }
                changed = self.reports.changed() => if changed.is_err() {
                    return Ok(());
                },
                () = sleep_until(spoke + patience / BEATS_PER_TIMEOUT) => if heard.elapsed() > patience {
                    return Err(silent().into());
                },
            }
            timeout(patience, client.report(&self.report())).await.map_err(|_| silent())??;
            spoke = Instant::now();
        }
    }

    fn report(&mut self) -> Report {
        let (mut report, at) = self.reports.borrow_and_update().clone();
        if let Some(work) = &mut report.work {
            work.progress.idle += at.elapsed();
        }
        report
    }
}

fn read_endpoint(folder: &Path, job: &str) -> io::Result<Endpoint> {
    let read = |name| fs::read_to_string(folder.join(name));
    let address: SocketAddr = read("address")?.trim().parse().map_err(io::Error::other)?;
    // Only `flexor local` has no certificate. Over any network, a missing one must not mean plain text.
    let authority = if address.ip() == Ipv4Addr::LOCALHOST { read("ca.crt").ok() } else { Some(read("ca.crt")?) };
    Ok(Endpoint { address, job: job.into(), token: read("token")?.trim().into(), authority })
}

/// Logs what the hosted coordinator has to say.
async fn narrate(host: Host) {
    let mut news = host.news();
    while news.changed().await.is_ok() {
        for notice in host.observe().2 {
            tracing::info!("{notice}");
        }
    }
}
