// A Lambda handler that knows nothing of the worker.
import { writeFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

/**
 * @param {{do: string, file: string, text: string}} event
 * @param {{clientContext: {custom: {taskToken: string}}, getRemainingTimeInMillis: () => number}} context
 */
export async function handler(event, context) {
  switch (event.do) {
    case "throw":
      throw Object.assign(new Error("none left"), { name: "OutOfStock" });
    case "wait":
      throw Object.assign(new Error("300"), { name: "RetryAfter" });
    case "crash":
      return process.exit(3);
    case "hang":
      writeFileSync(event.file, String(process.pid));
      return setTimeout(600_000);
    case "defer":
      writeFileSync(event.file, context.clientContext.custom.taskToken);
      return { "sfn-activity-worker:deferred": true };
  }
  console.warn("priced");
  return { text: event.text, has_time: context.getRemainingTimeInMillis() > 0, region: process.env.AWS_REGION };
}
