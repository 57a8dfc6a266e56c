pub mod time;pub mod os;pub mod host;pub mod schedule;
