/**
 * Your handler: a Lambda handler like any other. When a vendor says to wait, throw an error named
 * RetryAfter whose message starts with the seconds, and the whole queue pauses for that long.
 * @param {{items: number}} event
 * @returns {Promise<{cents: number}>}
 */
export async function handler(event) {
  if (!(event.items >= 1)) {
    // A state's Catch matches the error's name.
    throw new RangeError("order at least one item");
  }
  return { cents: event.items * 250 };
}
