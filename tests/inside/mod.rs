//! Tests that are compiled into the library, because they drive parts that are not public.

mod conformance;
mod simulation;
#[path = "../support/mod.rs"]
mod support;
