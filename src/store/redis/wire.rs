//! The arguments and reply of `lua/exchange.lua`.

use super::super::{Reply, Request, Row, Write};
use crate::model::{Epoch, FORMAT, Key};
use crate::time::Time;
use bytes::{Buf, Bytes};
use redis::{Cmd, RedisWrite, Value};
use smallvec::SmallVec;

pub struct Answer {
    pub reply: Reply,
    pub server_id: String,
    /// The namespace has ever seen a replica.
    pub replicated: bool,
    pub replicas: i64,
}

/// `verb` and `script` are `EVALSHA` and a hash, or `EVAL` and the source.
pub fn command(verb: &str, script: &str, keys: &[String; 3], request: &Request) -> Cmd {
    let announced_after = request.announced_after.unwrap_or(-1);
    let header = [
        FORMAT.into(),
        request.seen,
        request.epoch,
        request.not_before.0,
        request.not_after.0,
        announced_after,
        request.tag,
    ];
    let changes = &request.changes;
    let expected: Vec<_> = changes.iter().map(|change| change.expect.to_be_bytes()).collect();
    let flags = changes.iter().map(|change| {
        let write = match change.write {
            Write::Nothing => 0,
            Write::Put(_) if change.expect == 0 => 1,
            Write::Put(_) => 2,
            Write::Delete => 3,
        };
        write | u8::from(change.announce) << 2 | u8::from(change.linked) << 3
    });
    let numbered = || (1u16..).map(u16::to_be_bytes).zip(changes);
    let puts = |is_new: bool| {
        numbered().filter_map(move |(index, change)| match &change.write {
            Write::Put(body) if (change.expect == 0) == is_new => Some((index, &change.key, body)),
            _ => None,
        })
    };
    let notes = |is_erased: bool| {
        let all = numbered().flat_map(|(index, change)| {
            change.notes.iter().map(move |(key, body)| (index, key, body))
        });
        all.filter(move |(.., body)| body.is_empty() == is_erased)
    };
    let mut command = Cmd::with_capacity(12 + changes.len() * 3, 256 + changes.len() * 288);
    // Lua's numbers are doubles, which hold integers exactly up to 2^53.
    let header = header.map(|number| number.clamp(-1, 1 << 53).to_be_bytes());
    command.arg(verb).arg(script).arg(3).arg(keys).arg(header.as_flattened());
    command.arg(expected.as_flattened()).arg(flags.collect::<Vec<u8>>());
    command.arg(puts(false).flat_map(|(index, ..)| index).collect::<Vec<u8>>());
    for is_erased in [false, true] {
        command.arg(notes(is_erased).flat_map(|(index, ..)| index).collect::<Vec<u8>>());
    }
    changes.iter().for_each(|change| command.write_arg(change.key.as_bytes()));
    puts(true).for_each(|(.., body)| command.write_arg(body));
    for (_, key, body) in puts(false) {
        command.arg(&body_field(key)[..]).write_arg(body);
    }
    notes(false).for_each(|(_, key, body)| command.arg(key).write_arg(body));
    notes(true).for_each(|(_, key, _)| command.write_arg(key.as_bytes()));
    command
}

/// Where a rewritten record has its body. No key starts so, since no UTF-8 text holds this byte.
fn body_field(key: &str) -> SmallVec<[u8; 128]> {
    let mut field = SmallVec::from_slice(&[0xff]);
    field.extend_from_slice(key.as_bytes());
    field
}

/// Reads records without the script, each in one piece. [`rows`] reads the reply.
pub fn read_records<'a>(hash: &str, keys: impl Iterator<Item = &'a Key>) -> Cmd {
    let mut command = redis::cmd("HMGET");
    command.arg(hash);
    keys.for_each(|key| command.arg(key.as_bytes()).write_arg(&body_field(key)));
    command
}

/// Joins versions and bodies, as `with_body` does in the script.
pub fn rows(value: Value) -> Option<impl Iterator<Item = Option<Row>>> {
    Some(pairs(value)?.map(|(record, body)| {
        let row = row(bytes(record)?)?;
        Some(Row { body: bytes(body).filter(|_| row.body.is_empty()).unwrap_or(row.body), ..row })
    }))
}

/// `None` if this is not the reply to the request with this tag.
pub fn answer(value: Value, tag: i64) -> Option<Answer> {
    let [header, server_id, conflicts, announced] = array(value)?.try_into().ok()?;
    let mut header =
        Some(bytes(header)?).filter(|header| header.get(56..) == Some(&tag.to_be_bytes()))?;
    let [now, stamp, epoch, kept, accepted, replicated, replicas] =
        [(); 7].map(|()| header.get_i64());
    let conflict = |(index, record)| match index {
        Value::Int(index) => Some((index as usize, row(bytes(record)?))),
        _ => None,
    };
    let reply = Reply {
        now: Time(now),
        stamp,
        epoch: Epoch { id: epoch, kept: Some(kept) },
        accepted: accepted == 1,
        conflicts: pairs(conflicts)?.map(conflict).collect::<Option<_>>()?,
        announced: records(announced)?,
    };
    let server_id = String::from_utf8_lossy(&bytes(server_id)?).into();
    Some(Answer { reply, server_id, replicated: replicated == 1, replicas })
}

/// Reads a page of `HSCAN`: the next cursor, and the keys of records.
pub fn page(value: Value) -> Option<(Bytes, impl Iterator<Item = Key>)> {
    let [cursor, fields] = array(value)?.try_into().ok()?;
    let keys = pairs(fields)?
        .filter_map(|(field, _)| Some(Key::from(str::from_utf8(&bytes(field)?).ok()?)));
    Some((bytes(cursor)?, keys.filter(|key| &**key != "meta")))
}

/// Reads a flat list of keys and records.
fn records(value: Value) -> Option<Vec<(Key, Row)>> {
    let record =
        |(key, record)| Some((String::from_utf8_lossy(&bytes(key)?).into(), row(bytes(record)?)?));
    pairs(value)?.map(record).collect()
}

fn row(mut record: Bytes) -> Option<Row> {
    Some(Row { version: record.try_get_i64().ok()?, body: record })
}

pub fn bytes(value: Value) -> Option<Bytes> {
    match value {
        Value::BulkString(bytes) => Some(bytes.into()),
        _ => None,
    }
}

pub fn array(value: Value) -> Option<Vec<Value>> {
    value.into_sequence().ok()
}

fn pairs(value: Value) -> Option<impl Iterator<Item = (Value, Value)>> {
    let mut values = array(value)?.into_iter();
    Some(std::iter::from_fn(move || Some((values.next()?, values.next()?))))
}
