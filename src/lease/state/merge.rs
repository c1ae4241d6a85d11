//! What the parts of the state have in common.
//!
//! Every merge has three sides: this worker's own value, the `base` that it last saw in the table, and `theirs`, which
//! is what the table has now.

use std::collections::BTreeMap;

/// Takes their value, unless this worker has changed its own.
pub(crate) fn take_if_unchanged<T: Clone + PartialEq>(own: &mut T, base: &T, theirs: &T) {
    if own == base {
        own.clone_from(theirs);
    }
}

/// The same for each entry of a map.
pub(super) fn merge_entries<K: Clone + Ord, V: Clone + PartialEq>(
    own: &mut BTreeMap<K, V>,
    base: &BTreeMap<K, V>,
    theirs: &BTreeMap<K, V>,
) {
    for key in base.keys().chain(theirs.keys()) {
        let (known, their) = (base.get(key), theirs.get(key));
        if their != known && own.get(key) == known {
            match their {
                Some(value) => own.insert(key.clone(), value.clone()),
                None => own.remove(key),
            };
        }
    }
}

/// What says nothing is left out of the item, since a write is billed by its size.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
