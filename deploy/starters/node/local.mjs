// Calls the handler on this computer, in place of AWS's runtime client, which needs a compiler to install.
// The handler must be async.
import { URL, fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("handler", import.meta.url)));
const { handler } = await import("./handler/app.mjs");

const api = `http://${process.env.AWS_LAMBDA_RUNTIME_API}/2018-06-01/runtime/invocation`;

/** @param {Headers} headers */
function contextOf(headers) {
  const deadline = Number(headers.get("lambda-runtime-deadline-ms"));
  return {
    awsRequestId: headers.get("lambda-runtime-aws-request-id"),
    invokedFunctionArn: headers.get("lambda-runtime-invoked-function-arn"),
    functionName: process.env.AWS_LAMBDA_FUNCTION_NAME,
    functionVersion: process.env.AWS_LAMBDA_FUNCTION_VERSION,
    memoryLimitInMB: process.env.AWS_LAMBDA_FUNCTION_MEMORY_SIZE,
    logGroupName: process.env.AWS_LAMBDA_LOG_GROUP_NAME,
    logStreamName: process.env.AWS_LAMBDA_LOG_STREAM_NAME,
    clientContext: JSON.parse(headers.get("lambda-runtime-client-context") ?? "null") ?? undefined,
    getRemainingTimeInMillis: () => deadline - Date.now(),
  };
}

/** @param {unknown} thrown */
function failureOf(thrown) {
  return thrown instanceof Error
    ? { errorType: thrown.name, errorMessage: thrown.message, trace: thrown.stack?.split("\n") }
    : { errorType: typeof thrown, errorMessage: String(thrown) };
}

for (;;) {
  const next = await fetch(`${api}/next`);
  const context = contextOf(next.headers);
  const [path, result] = await Promise.resolve(next.json())
    .then((event) => Reflect.apply(handler, undefined, [event, context]))
    .then(
      (output) => ["response", output ?? null],
      (thrown) => ["error", failureOf(thrown)],
    );
  const reply = await fetch(`${api}/${context.awsRequestId}/${path}`, { method: "POST", body: JSON.stringify(result) });
  await reply.text();
}
