//! The settlement of `jobs.toml` as a Rust handler. `examples/settlement/run` starts it.

use solocron::{Config, Context, Fenced, HandlerResult};
use std::path::Path;
use std::time::Duration;

async fn write_payouts(context: &Context) -> HandlerResult {
    let (ledger, connection) =
        tokio_postgres::connect(&std::env::var("LEDGER")?, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    let (day, token, key) =
        (context.date().to_string(), context.fencing_token(), context.idempotency_key());
    match ledger.execute("SELECT settle($1::text::date, $2, $3)", &[&day, &token, &key]).await {
        Err(error) if error.code().is_some_and(|code| code.code() == "FENCE") => Err(Fenced.into()),
        result => Ok(result.map(drop)?),
    }
}

/// solocron stops a handler at its next `await`. This one blocks instead, as heavy computation or a
/// synchronous driver does, so after a freeze only the ledger can refuse it.
fn settle(context: &Context) -> HandlerResult {
    let scratch = std::env::var("SCRATCH")?;
    std::fs::write(Path::new(&scratch).join("working"), "")?;
    while context.attempt() == 1 && !Path::new(&scratch).join("thawed").exists() {
        std::thread::sleep(Duration::from_millis(100));
    }
    tokio::runtime::Handle::current().block_on(write_payouts(context))
}

#[tokio::main]
async fn main() -> Result<(), solocron::Error> {
    tracing_subscriber::fmt().with_ansi(false).with_target(false).init();
    let jobs =
        include_str!("jobs.toml").replace(r#"command = "./settle.sh""#, r#"handler = "settle""#);
    let config = Config::from_toml(&jobs)?.listen("127.0.0.1:0");
    solocron::run(
        config.handler("settle", async |context| tokio::task::block_in_place(|| settle(&context))),
    )
    .await
}
