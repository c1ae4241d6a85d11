// step-function-worker with an echo handler, 16 polls and keep-alive.
const Worker = require("step-function-worker");

const endpoint = process.env.AWS_ENDPOINT_URL ?? "";
const { Agent } = endpoint.startsWith("https:") ? require("node:https") : require("node:http");

/**
 * @param {{value?: unknown}} input
 * @param {(error: Error | null, output: object) => void} done
 */
function echo(input, done) {
  done(null, { result: "SUCCESS", echo: input.value ?? null });
}

new Worker({
  activityArn: process.env.WORKER_ACTIVITY_ARN,
  workerName: "node",
  concurrency: 16,
  awsConfig: { endpoint, httpOptions: { agent: new Agent({ keepAlive: true }) } },
  fn: echo,
});
