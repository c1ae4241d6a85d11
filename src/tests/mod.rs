//! Tests of the whole worker against the stand-in. Most run in memory on a paused clock.

mod activities;
mod backlog;
mod batch;
mod breaker;
mod calls;
mod clients;
mod contract;
mod cost;
mod crashes;
mod daemon;
mod declared;
mod deferred;
mod drain;
mod echo;
mod faults;
mod fleet;
mod function;
mod groups;
mod groups_and_rules;
mod hooks;
mod job_rig;
mod jobs;
mod jobs_together;
mod limits_together;
mod machines;
mod metrics;
mod named_limits;
mod network;
mod outlook;
mod overrides;
mod pause;
mod payload;
mod queues;
mod rate;
mod release;
mod remote;
mod revisions;
mod rig;
mod sdk;
mod settings;
mod simulation;
mod slices;
mod slow_calls;
mod stalls;
mod table_contract;
mod task;
mod tenants;
mod throttles;
mod trial;
mod units;
mod vendors;
mod wake_ups;
mod watch;

// As in the binary. The simulation spends a quarter of its time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
