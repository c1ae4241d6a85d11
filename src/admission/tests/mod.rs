//! The core by itself. It is given the time, so these tests need no runtime and wait for no clock.

mod bench;
mod blame;
mod inputs;
mod lanes;
mod limits;
mod sync;
