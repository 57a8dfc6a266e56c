//! A node in ten lines: `cargo run --example embed`.

use solocron::{Config, Job};

#[tokio::main]
async fn main() -> Result<(), solocron::Error> {
    let hello = Job::new("hello", "@every 2s").run(|context| async move {
        println!("tick {}, fencing token {}", context.tick(), context.fencing_token());
        Ok(())
    });
    solocron::run(Config::new("sqlite:target/embed.db").job(hello)).await
}
