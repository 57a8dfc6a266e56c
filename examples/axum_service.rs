//! A web service whose replicas share a job: `cargo run --example axum_service`, several times.

use axum::Router;
use axum::routing::get;
use solocron::{Config, Job, Node};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runs_here = Arc::new(AtomicU64::new(0));
    let runs = runs_here.clone();
    let expire_carts = Job::new("expire-carts", "@every 2s").run(move |_| {
        runs.fetch_add(1, Ordering::Relaxed);
        async { Ok(()) }
    });
    let store = std::env::var("STORE").unwrap_or("sqlite:target/shop.db".into());
    let node = Node::start(Config::new(&store).namespace("shop").job(expire_carts))?;

    let routes = Router::new().route(
        "/",
        get(async move || format!("this replica has run the job {runs_here:?} times\n")),
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
    };
    axum::serve(listener, routes).with_graceful_shutdown(stop).await?;

    // The service owns the signals, so it tells the node when to stop.
    Ok(node.shutdown().await?)
}
