//! The arguments and reply of `lua/exchange.lua`.

use super::super::{Reply, Request, Row, Write};
use crate::model::{Epoch, FORMAT, Key};
use crate::time::Time;
use bytes::{Buf, Bytes};
use redis::{Cmd, Value};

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
            Write::Put(_) => 1,
            Write::Delete => 2,
        };
        write | u8::from(change.announce) << 2 | u8::from(change.linked) << 3
    });
    let notes = (1u16..).zip(changes).flat_map(|(index, change)| {
        change.notes.iter().map(move |(key, body)| (index.to_be_bytes(), key, body))
    });
    let (erased, written): (Vec<_>, Vec<_>) = notes.partition(|(.., body)| body.is_empty());
    let mut command = Cmd::with_capacity(12 + changes.len() * 2, changes.len() * 224);
    // Lua's numbers are doubles, which hold integers exactly up to 2^53.
    let header = header.map(|number| number.clamp(-1, 1 << 53).to_be_bytes());
    command.arg(verb).arg(script).arg(3).arg(keys).arg(header.as_flattened());
    command.arg(expected.as_flattened()).arg(flags.collect::<Vec<u8>>());
    for notes in [&written, &erased] {
        command.arg(notes.iter().flat_map(|(index, ..)| *index).collect::<Vec<u8>>());
    }
    for change in changes {
        command.arg(change.key.as_bytes());
    }
    for change in changes {
        command.arg(if let Write::Put(body) = &change.write { &body[..] } else { &[] });
    }
    for (_, key, body) in written {
        command.arg(key).arg(body);
    }
    for (_, key, _) in erased {
        command.arg(key);
    }
    command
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

/// Reads a flat list of keys and records.
pub fn records(value: Value) -> Option<Vec<(Key, Row)>> {
    let record =
        |(key, record)| Some((String::from_utf8_lossy(&bytes(key)?).into(), row(bytes(record)?)?));
    pairs(value)?.map(record).collect()
}

pub fn row(mut record: Bytes) -> Option<Row> {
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
