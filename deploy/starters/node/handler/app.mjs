/**
 * Your handler. It is an ordinary Lambda handler, whose event is the task's input.
 *
 * The worker knows the 429 errors of common clients, and slows down for them. If an API says to wait 30 seconds,
 * you can also throw an error whose name is "RetryAfter" and whose message is "30".
 * @param {{items: number}} event
 * @returns {Promise<{cents: number}>}
 */
export async function handler(event) {
  if (!(event.items >= 1)) {
    // machine.asl.json lists this name as a bad input, so the task fails at once and the queue goes on.
    throw Object.assign(new Error("order at least one item"), { name: "InvalidOrder" });
  }
  return { cents: event.items * 250 };
}
