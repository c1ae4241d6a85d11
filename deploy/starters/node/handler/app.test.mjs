import assert from "node:assert/strict";
import test from "node:test";
import { handler } from "./app.mjs";

test("it prices an order", async () => {
  assert.deepEqual(await handler({ items: 2 }), { cents: 500 });
});
