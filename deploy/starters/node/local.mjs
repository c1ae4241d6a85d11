// Runs the handler on this computer, in place of AWS's runtime client, which needs a compiler to install.
import { handler } from "./handler/app.mjs";

const api = `http://${process.env.AWS_LAMBDA_RUNTIME_API}/2018-06-01/runtime/invocation`;

for (;;) {
  const next = await fetch(`${api}/next`);
  const awsRequestId = next.headers.get("lambda-runtime-aws-request-id");
  const deadline = Number(next.headers.get("lambda-runtime-deadline-ms"));
  const context = { awsRequestId, getRemainingTimeInMillis: () => deadline - Date.now() };
  const [path, result] = await Promise.resolve(next.json())
    .then((event) => Reflect.apply(handler, undefined, [event, context]))
    .then(
      (output) => ["response", output ?? null],
      (error) => ["error", { errorType: error?.name, errorMessage: error?.message }],
    );
  await (await fetch(`${api}/${awsRequestId}/${path}`, { method: "POST", body: JSON.stringify(result) })).text();
}
