//! Tests of the whole worker against the stand-in. Most run in memory on a paused clock.

mod contract;
mod drain;
mod echo;
mod network;
mod release;
mod rig;
mod sdk;
mod settings;
mod task;
