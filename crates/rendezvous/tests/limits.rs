//! Callers that are oversized, malformed, too fast, too slow or of another release are dropped, and an agent beside
//! them notices nothing.

mod sample;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_rendezvous::{
    Coordinator, Hello, Host, MAX_MESSAGE_BYTES, Settings, VERSION,
    client::{Client, Endpoint, Error},
    server::{self, CoordinatorLocation},
};
use futures::{SinkExt, StreamExt};
use serde_json::{Value, from_value};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message};

/// Half the time after which a silent agent is dropped anyway.
const DEADLINE: Duration = Duration::from_secs(30);

fn hello(pod: &str) -> Value {
    let mut hello = sample::hello(pod);
    hello["report"]["work"] = Value::Null;
    hello
}

async fn say_until_dropped(address: SocketAddr, pod: &str, texts: impl Iterator<Item = String>) {
    let request = ClientRequestBuilder::new(format!("ws://host/{VERSION}/jobs/job").parse().unwrap());
    let stream = TcpStream::connect(address).await.unwrap();
    let (mut socket, _) =
        tokio_tungstenite::client_async(request.with_header("authorization", "Bearer own"), stream).await.unwrap();
    for text in [hello(pod).to_string()].into_iter().chain(texts) {
        _ = socket.send(Message::text(text)).await;
    }
    while let Some(Ok(_)) = socket.next().await {}
}

async fn serve() -> (SocketAddr, Host) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let host = Host::spawn(Coordinator::open(Settings::default(), Instant::now()));
    let directory = ("job".to_owned(), CoordinatorLocation::Here { host: host.clone(), token: "own".into() });
    tokio::spawn(server::serve(listener, None, Arc::new(directory)));
    (address, host)
}

#[tokio::test]
async fn an_agent_that_speaks_protocol_v1_is_told_to_upgrade() {
    let (address, _host) = serve().await;
    let request = ClientRequestBuilder::new("ws://host/v1/jobs/job".parse().unwrap());
    let stream = TcpStream::connect(address).await.unwrap();
    let result = tokio_tungstenite::client_async(request.with_header("authorization", "Bearer own"), stream).await;
    assert!(matches!(result, Err(tungstenite::Error::Http(response)) if response.status() == 426));
}

#[tokio::test]
async fn each_kind_of_bad_caller_is_dropped_and_harms_no_agent() {
    let (address, host) = serve().await;
    let endpoint = |token: &str| Endpoint { address, job: "job".into(), token: token.into(), authority: None };
    assert!(
        matches!(Client::connect(&endpoint("another job's")).await, Err(Error::Rejected(why)) if why.contains("401"))
    );

    let mut slow = TcpStream::connect(address).await.unwrap();
    slow.write_all(format!("GET /{VERSION}/jobs/job HTTP/1.1\r\nHost:").as_bytes()).await.unwrap();
    let mut agent = Client::connect(&endpoint("own")).await.unwrap();
    let greeting: Hello = from_value(hello("good")).unwrap();
    agent.send_hello(&greeting).await.unwrap();

    let report = hello("")["report"].to_string();
    let all = async {
        tokio::join!(
            say_until_dropped(address, "large", [report.clone() + &" ".repeat(MAX_MESSAGE_BYTES)].into_iter()),
            say_until_dropped(address, "malformed", ["{".into()].into_iter()),
            say_until_dropped(address, "fast", std::iter::repeat_n(report.clone(), 20_000)),
            async { slow.read_to_end(&mut Vec::new()).await },
            async {
                for _ in 0..1500 {
                    agent.report(&greeting.report).await.expect("an eager agent paces itself");
                }
            },
        )
    };
    _ = timeout(DEADLINE, all).await.expect("all are dropped");
    assert!(agent.receive().await.is_ok() && host.connections() == 1);
}
