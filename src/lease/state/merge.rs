//! What the parts of the state have in common.
//!
//! Every merge has three sides: this worker's own value, the `base` that it last saw in the table, and `theirs`, which
//! is what the table has now.

/// Takes their value, unless this worker has changed its own.
pub(crate) fn take_if_unchanged<T: Clone + PartialEq>(own: &mut T, base: &T, theirs: &T) {
    if own == base {
        own.clone_from(theirs);
    }
}

/// What says nothing is left out of the item, since a write is billed by its size.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
