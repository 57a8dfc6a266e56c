//! A node that embeds solocron, for tests: `chaos_node NAME [STORE]` runs `solocron.toml` with the
//! handlers `work` and `panic`. `work` writes to the ledger as `work.sh` does.

use solocron::{Config, Context};
use std::fs::File;
use std::io::Write;
use std::time::Duration;

fn note(mut ledger: &File, step: &str, context: &Context) -> std::io::Result<()> {
    let at = jiff::Timestamp::now().as_microsecond();
    let (job, tick, attempt, token) =
        (context.job(), context.tick(), context.attempt(), context.fencing_token());
    ledger.write_all(
        format!(
            "{step} {at} {job} {tick} {attempt} {token} {} {}\n",
            context.node(),
            context.idempotency_key()
        )
        .as_bytes(),
    )
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), solocron::Error> {
    tracing_subscriber::fmt().with_ansi(false).with_target(false).init();
    let ledger: &File =
        Box::leak(Box::new(File::options().create(true).append(true).open("ledger")?));
    let mut arguments = std::env::args().skip(1);
    let config = Config::load("solocron.toml")?.node(arguments.next().expect("a name"));
    let config = arguments.fold(config, |config, store| config.store(&store));
    let config = config.handler("panic", async |_| panic!("on purpose")).handler(
        "work",
        move |context| async move {
            note(ledger, "start", &context)?;
            // One in fifty is slow, and ignores its cancellation token.
            for _ in 0..if fastrand::u8(..50) == 0 { fastrand::u8(..15) } else { 0 } {
                tokio::time::sleep(Duration::from_millis(200)).await;
                note(ledger, "beat", &context)?;
            }
            Ok(note(ledger, "succeed", &context)?)
        },
    );
    solocron::run(config).await
}
