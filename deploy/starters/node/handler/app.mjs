/**
 * Your handler: a Lambda handler like any other. A 429 from a common client needs nothing. To pass on
 * a vendor's wait, throw an error named RetryAfter whose message starts with the seconds.
 * @param {{items: number}} event
 * @returns {Promise<{cents: number}>}
 */
export async function handler(event) {
  if (!(event.items >= 1)) {
    // machine.asl.json gives an error of this name no retry, so it never pauses the queue. A Catch matches it too.
    throw Object.assign(new Error("order at least one item"), { name: "InvalidOrder" });
  }
  return { cents: event.items * 250 };
}
