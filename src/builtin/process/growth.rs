//! Notices a long-lived process that leaks memory or children, before the machine is full.

use super::Slots;
use super::system::Gauge;

const MAX_ZOMBIES: usize = 32;

pub(crate) struct Growth {
    leader: i32,
    gauge: Option<Gauge>,
    /// What the leader took after its first task, and the rest of its group when that was first sampled.
    first_leader_bytes: Option<u64>,
    first_follower_bytes: Option<u64>,
    last_bytes: u64,
}

impl Growth {
    pub(crate) fn of(leader: i32) -> Self {
        Self { leader, gauge: Gauge::of(leader), first_leader_bytes: None, first_follower_bytes: None, last_bytes: 0 }
    }

    /// Call it after each task. It says why the process should be replaced, if it should.
    pub(crate) fn excess(&mut self, slots: &Slots) -> Option<String> {
        let leader_bytes = self.gauge.as_ref()?.bytes()?;
        let first_leader_bytes = *self.first_leader_bytes.get_or_insert(leader_bytes);
        let (followers, share) = slots.sampled(self.leader)?;
        if followers.zombies > MAX_ZOMBIES {
            return Some(format!("it has not reaped {} child processes that have ended", followers.zombies));
        }
        let first_bytes = first_leader_bytes + *self.first_follower_bytes.get_or_insert(followers.bytes);
        let bytes = leader_bytes + followers.bytes;
        let last_step = bytes.saturating_sub(self.last_bytes.max(first_bytes));
        self.last_bytes = bytes;
        // A new process would be no smaller than one that has hardly grown.
        let has_grown = bytes > first_bytes + first_bytes / 4;
        if has_grown && bytes + last_step > share {
            let [first, now, share] = [first_bytes, bytes, share].map(|bytes| bytes >> 20);
            return Some(format!("it has grown from {first} to {now} MiB, and its share of the memory is {share} MiB"));
        }
        None
    }
}
