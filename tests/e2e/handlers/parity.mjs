// Shows everything that a handler can see, and fails in each way that one can.
import { existsSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { setTimeout } from "node:timers/promises";

let calls = 0;

/**
 * @param {{do: string, value: unknown, missing: {field: unknown}}} event
 * @param {{getRemainingTimeInMillis: () => number}} context
 */
export async function handler(event, context) {
  calls += 1;
  switch (event.do) {
    case "echo":
      return event.value;
    case "throw":
      throw Object.assign(new Error("none left of 語"), { name: "OutOfStock" });
    case "bug":
      return event.missing.field;
    case "unencodable":
      return 1n;
    case "hang":
      return setTimeout(600_000);
    case "crash":
      return process.exit(3);
    case "environment":
      return { ...process.env };
    case "context":
      return { ...context, seconds_left: Math.round(context.getRemainingTimeInMillis() / 1000) };
  }
  const file = existsSync(`${tmpdir()}/kept`);
  writeFileSync(`${tmpdir()}/kept`, "");
  return { calls, file };
}
