//! Settings before they are understood. TOML files, crontabs and code all produce these, so one
//! set of checks serves all three.

use super::source::{Place, Problem, Source, suggest};
use crate::time::parse_duration;
use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Text(String),
    Flag(bool),
    Number(i64),
    List(Vec<Setting>),
    Table(Vec<Setting>),
}

/// A value with its name. An item of a list has the list's name.
#[derive(Clone, Debug)]
pub struct Setting {
    pub name: Cow<'static, str>,
    pub name_place: Place,
    pub value: Value,
    pub place: Place,
}

impl PartialEq for Setting {
    fn eq(&self, other: &Setting) -> bool {
        (&self.name, &self.value) == (&other.name, &other.value)
    }
}

pub type Checked<T> = Result<T, Problem>;

pub fn read_toml(source: &Arc<Source>) -> Checked<Vec<Setting>> {
    let table = DeTable::parse(&source.text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line =
            source.text.get(offset..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let hint = if line.contains(['“', '”', '‘', '’']) {
            "; replace the curly quotes with straight ones"
        } else {
            ""
        };
        source.at(offset).problem(format!("{}{hint}", error.message()))
    })?;
    Ok(from_table(source, table.into_inner()))
}

fn from_table(source: &Arc<Source>, table: DeTable) -> Vec<Setting> {
    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let setting = |(name, value): (Spanned<Cow<str>>, _)| {
        from_value(source, name.get_ref(), name.span().start, value)
    };
    entries.into_iter().map(setting).collect()
}

fn from_value(
    source: &Arc<Source>,
    name: &str,
    name_offset: usize,
    value: Spanned<DeValue>,
) -> Setting {
    let span = value.span();
    let as_written = || Value::Text(source.text[span.clone()].into());
    let value = match value.into_inner() {
        DeValue::String(text) => Value::Text(text.into_owned()),
        DeValue::Boolean(flag) => Value::Flag(flag),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| as_written(), Value::Number),
        DeValue::Float(_) | DeValue::Datetime(_) => as_written(),
        DeValue::Array(items) => Value::List(
            items.into_iter().map(|item| from_value(source, name, name_offset, item)).collect(),
        ),
        DeValue::Table(table) => Value::Table(from_table(source, table)),
    };
    Setting {
        name: name.to_owned().into(),
        name_place: source.at(name_offset),
        value,
        place: source.at(span.start),
    }
}

impl Setting {
    pub fn new(name: impl Into<Cow<'static, str>>, value: Value, place: &Place) -> Setting {
        Setting { name: name.into(), name_place: place.clone(), value, place: place.clone() }
    }

    pub fn list(
        name: &'static str,
        items: impl IntoIterator<Item = impl Into<String>>,
        place: &Place,
    ) -> Setting {
        let items =
            items.into_iter().map(|item| Setting::new(name, Value::Text(item.into()), place));
        Setting::new(name, Value::List(items.collect()), place)
    }

    pub fn problem(&self, cause: impl std::fmt::Display) -> Problem {
        self.place.problem(format!("{}: {cause}", self.name))
    }

    pub fn check<T>(&self, result: Result<T, String>) -> Checked<T> {
        result.map_err(|cause| self.problem(cause))
    }

    pub fn text(&self) -> Checked<&str> {
        match &self.value {
            Value::Text(text) if text.contains('\0') => {
                Err(self.problem("text cannot hold a NUL character"))
            }
            Value::Text(text) => Ok(text),
            _ => Err(self.problem("expected text in quotes")),
        }
    }

    /// Text, or a number or flag as it was written.
    pub fn scalar(&self) -> Checked<Cow<'_, str>> {
        match &self.value {
            Value::Number(number) => Ok(number.to_string().into()),
            Value::Flag(flag) => Ok(flag.to_string().into()),
            _ => self.text().map(Cow::from),
        }
    }

    pub fn flag(&self) -> Checked<bool> {
        self.scalar()
            .ok()
            .and_then(|text| text.trim().to_lowercase().parse().ok())
            .ok_or_else(|| self.problem("expected true or false"))
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Checked<u32> {
        let number = self
            .scalar()
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.problem(format!(
                "expected a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    pub fn duration(&self) -> Checked<Duration> {
        self.check(parse_duration(&self.scalar()?))
    }

    /// A duration, or `None` for "none".
    pub fn limit(&self) -> Checked<Option<Duration>> {
        if self.scalar()?.trim().eq_ignore_ascii_case("none") {
            Ok(None)
        } else {
            self.duration().map(Some)
        }
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Checked<T> {
        let word = self.text()?.trim();
        choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word))
            .map(|(_, choice)| *choice)
            .ok_or_else(|| {
                let names = || choices.iter().map(|(name, _)| *name);
                let all = names().collect::<Vec<_>>().join(", ");
                self.problem(format!(
                    "`{word}` is none of {all}{}",
                    suggest(word, names()).unwrap_or_default()
                ))
            })
    }

    /// A list's items, or a single value as a list of one.
    pub fn items(&self) -> &[Setting] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn table(&self) -> Checked<&[Setting]> {
        match &self.value {
            Value::Table(settings) => Ok(settings),
            _ => Err(self.problem("expected a table, like { name = \"value\" }")),
        }
    }

    pub fn name(&self) -> Checked<&str> {
        let name = self.text()?.trim();
        self.check(crate::model::key::check_name(name).map(|()| name))
    }

    /// Names, sorted and each once. A table reads as `key=value` for each of its entries.
    pub fn names(&self) -> Checked<Vec<String>> {
        let mut names: Vec<String> = match &self.value {
            Value::Table(pairs) => pairs
                .iter()
                .map(|pair| Ok(format!("{}={}", pair.name, pair.scalar()?)))
                .collect::<Checked<_>>()?,
            _ => self
                .items()
                .iter()
                .map(|item| item.name().map(String::from))
                .collect::<Checked<_>>()?,
        };
        names.sort();
        names.dedup();
        Ok(names)
    }
}

/// The settings of one table, each under its proper name. Inline, so that a large list is one block
/// of memory, which goes back to the system whole.
#[derive(Clone, Debug, Default)]
pub struct Settings(pub smallvec::SmallVec<[Setting; 4]>);

impl Settings {
    /// Names match in any letter case, and with `-` for `_`. A repeat must have the same value.
    pub fn add(&mut self, mut setting: Setting, known: &[&'static str], of: &str) -> Checked<()> {
        let is_same = |proper: &&&str| {
            proper.bytes().eq(setting
                .name
                .bytes()
                .map(|byte| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() }))
        };
        let Some(proper) = known.iter().find(is_same) else {
            let hint = suggest(&setting.name, known.iter().copied());
            let hint = hint.unwrap_or_else(|| format!("; it takes {}", known.join(", ")));
            return Err(setting
                .name_place
                .problem(format!("unknown key `{}` in {of}{hint}", setting.name)));
        };
        setting.name = Cow::Borrowed(proper);
        match self.get(proper) {
            None => self.0.push(setting),
            Some(first) if first.value == setting.value => {}
            Some(first) => {
                return Err(
                    setting.problem(format!("already set to something else at {}", first.place))
                );
            }
        }
        Ok(())
    }

    pub fn of(table: &Setting, known: &[&'static str]) -> Checked<Settings> {
        let mut settings = Settings::default();
        table.table()?.iter().try_for_each(|setting| {
            settings.add(setting.clone(), known, &format!("`{}`", table.name))
        })?;
        Ok(settings)
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.name == name)
    }

    pub fn read<'a, T>(
        &'a self,
        name: &str,
        read: impl FnOnce(&'a Setting) -> Checked<T>,
    ) -> Checked<Option<T>> {
        self.get(name).map(read).transpose()
    }

    pub fn set(&mut self, setting: Setting) {
        self.0.retain(|old| old.name != setting.name);
        self.0.push(setting);
    }
}
