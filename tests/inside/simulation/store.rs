//! A store in memory that can roll back and have its clock stepped, behind a network that loses,
//! delays and reorders.

use super::{World, sleep};
use crate::model::{self, Entry, Key, Stamp, key};
use crate::store::rules::{self, Meta};
use crate::store::{Facts, Look, Reply, Request, Row, Sight, Store, StoreError, Write};
use crate::time::Time;
use futures_util::future::BoxFuture;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock, Mutex};
use tokio::sync::oneshot;

#[derive(Clone, Default)]
pub struct Snapshot {
    meta: Meta,
    /// Each with the stamp at which it was last announced.
    records: BTreeMap<Key, (Row, Stamp)>,
    /// How many entries had been withdrawn.
    withdrawals: usize,
}

#[derive(Default)]
pub struct Memory {
    pub data: Snapshot,
    /// Like Redis, and unlike SQL, it cannot tell being new from having been wiped.
    pub is_volatile: bool,
    restored: bool,
    pub is_down: bool,
    pub clock_error: i64,
    pub requests: u64,
    withdrawn: Vec<(Place, (String, Entry))>,
    /// Those that a rollback has lost as well.
    pub entries: BTreeMap<Place, (String, Entry)>,
}

/// The epoch in which an entry was written, its job, and its number.
type Place = (Stamp, String, u64);

impl Snapshot {
    pub fn has(&self, key: &Key) -> bool {
        self.records.contains_key(key)
    }
}

impl Memory {
    pub fn restore(&mut self, snapshot: Snapshot) {
        self.entries.extend(self.withdrawn.drain(snapshot.withdrawals.min(self.withdrawn.len())..));
        (self.data, self.restored) = (snapshot, true);
    }

    fn exchange(&mut self, request: &Request, now: Time) -> Reply {
        self.requests += 1;
        let Snapshot { meta, records, withdrawals } = &mut self.data;
        let restored = std::mem::take(&mut self.restored) || (self.is_volatile && meta.stamp == 0);
        let read = |key: &str| Ok::<_, Infallible>(records.get(key).map(|(row, _)| row.clone()));
        let Ok((mut reply, changes)) =
            rules::decide(meta, request, Time(now.0 + self.clock_error), restored, read);
        for change in changes {
            let announced = if change.announce {
                reply.stamp
            } else {
                records.get(&change.key).map_or(0, |(_, announced)| *announced)
            };
            match &change.write {
                Write::Nothing => {}
                Write::Put(body) => {
                    _ = records.insert(
                        change.key.clone(),
                        (Row { version: reply.stamp, body: body.clone() }, announced),
                    )
                }
                Write::Delete => _ = records.remove(&change.key),
            }
            trace(&change.key, records.get(&change.key), &reply);
            for (note, body) in &change.notes {
                let (record, number) = note.split_once('\n').unwrap();
                let (Some((job, _)), Ok(number)) = (key::job_parts(record), number.parse()) else {
                    continue;
                };
                let place = (meta.epoch.id, record.to_owned(), number);
                match model::decode(body) {
                    Some(entry) => _ = self.entries.insert(place, (job.into(), entry)),
                    None => self.withdrawn.extend(self.entries.remove_entry(&place)),
                }
            }
        }
        *withdrawals = self.withdrawn.len();
        if let Some(after) = request.announced_after.filter(|_| reply.accepted) {
            let announced = records.iter().filter(|(_, (_, announced))| *announced > after);
            reply.announced = announced.map(|(key, (row, _))| (key.clone(), row.clone())).collect();
        }
        reply
    }
}

/// With `TRACE=JOB,JOB`, prints every write of those jobs' records.
fn trace(key: &Key, stored: Option<&(Row, Stamp)>, reply: &Reply) {
    static JOBS: LazyLock<String> = LazyLock::new(|| std::env::var("TRACE").unwrap_or_default());
    if let Some(((job, _), (row, _))) = key::job_parts(key).zip(stored)
        && JOBS.split(',').any(|traced| traced == job)
    {
        let record = crate::lease::Known::from_row(key.clone(), row.clone()).record().unwrap();
        println!("{} in epoch {}: {job} {record:?}", reply.now, Time(reply.epoch.id));
    }
}

/// One node's way to the store.
pub struct Link {
    world: Arc<World>,
    pub weather: Mutex<Weather>,
}

#[derive(Clone, Copy, Default)]
pub struct Weather {
    /// The chance that a request, and then that its reply, is lost.
    pub request_loss: f64,
    pub reply_loss: f64,
    /// The most seconds that they are delayed by.
    pub request_delay: f64,
    pub reply_delay: f64,
}

impl Weather {
    pub const CUT: Weather =
        Weather { request_loss: 1.0, reply_loss: 1.0, request_delay: 0.0, reply_delay: 0.0 };
}

impl Link {
    pub fn new(world: &Arc<World>) -> Arc<Link> {
        Arc::new(Link { world: world.clone(), weather: Mutex::default() })
    }

    pub fn set(&self, weather: Weather) {
        *self.weather.lock().unwrap() = weather;
    }
}

impl Store for Link {
    fn exchange(&self, request: Request) -> BoxFuture<'_, Result<Reply, StoreError>> {
        let (world, weather) = (self.world.clone(), *self.weather.lock().unwrap());
        if world.store.lock().unwrap().is_down {
            return Box::pin(std::future::ready(Err(StoreError::Unavailable(
                "connection refused".into(),
            ))));
        }
        let (answer, answered) = oneshot::channel();
        // Apart from the sender: a request goes on when its sender has given up, frozen or died.
        tokio::spawn(async move {
            sleep(world.between(0.0, 0.001 + weather.request_delay)).await;
            if world.chance(weather.request_loss) || world.store.lock().unwrap().is_down {
                return;
            }
            let reply = world.store.lock().unwrap().exchange(&request, world.now());
            if weather.reply_delay > 0.0 {
                sleep(world.between(0.0, weather.reply_delay)).await;
            }
            let _ = (!world.chance(weather.reply_loss)).then(|| answer.send(reply));
        });
        Box::pin(async move {
            match answered.await {
                Ok(reply) => Ok(reply),
                Err(_) if self.world.chance(0.3) => {
                    Err(StoreError::Unknown("connection reset".into()))
                }
                Err(_) => std::future::pending().await,
            }
        })
    }

    fn look<'a>(&'a self, look: &'a Look) -> BoxFuture<'a, Result<Sight, StoreError>> {
        let Look::RecordsStartingWith(prefix) = look else {
            unreachable!("nodes look only to sweep")
        };
        let store = self.world.store.lock().unwrap();
        let rows = store
            .data
            .records
            .iter()
            .filter(|(key, _)| key.starts_with(prefix))
            .map(|(key, (row, _))| (key.clone(), row.clone()));
        Box::pin(std::future::ready(Ok(Sight {
            now: Time(self.world.now().0 + store.clock_error),
            rows: rows.collect(),
        })))
    }

    fn facts(&self) -> BoxFuture<'_, Result<Facts, StoreError>> {
        unreachable!("only `doctor` asks")
    }
}
