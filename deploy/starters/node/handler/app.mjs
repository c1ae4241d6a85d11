/**
 * Your handler: a Lambda handler like any other. When a vendor says to wait, throw an error named
 * RetryAfter whose message starts with the seconds, and the whole queue pauses and slows down.
 * @param {{items: number}} event
 * @returns {Promise<{cents: number}>}
 */
export async function handler(event) {
  if (!(event.items >= 1)) {
    // The breaker ignores an error of this name and no rule retries it, unlike any other. A Catch matches it too.
    throw Object.assign(new Error("order at least one item"), { name: "InvalidOrder" });
  }
  return { cents: event.items * 250 };
}
