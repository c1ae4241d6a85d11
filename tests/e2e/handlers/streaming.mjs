// A streaming handler that fails after it has begun to answer.
import { setTimeout } from "node:timers/promises";

/** @typedef {(event: unknown, stream: import("node:stream").Writable) => Promise<void>} Streaming */

/** @type {{streamifyResponse: (handler: Streaming) => Streaming}} */
const awslambda = Reflect.get(globalThis, "awslambda");

export const handler = awslambda.streamifyResponse(async (_, stream) => {
  stream.write('{"rows": [');
  await setTimeout(50);
  throw Object.assign(new Error("the cursor closed"), { name: "CursorLost" });
});
