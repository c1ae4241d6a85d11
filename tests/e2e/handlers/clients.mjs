// A handler that calls a vendor through a real client, and knows nothing of the worker.
import { createRequire } from "node:module";

// The clients are installed with the tools, outside the project.
const load = createRequire(`${process.env.CLIENTS_FOLDER}/`);
const { OpenAI } = load("openai");
const { Anthropic } = load("@anthropic-ai/sdk");
const axios = load("axios");

const request = { model: "m", max_tokens: 1, messages: [{ role: "user", content: "hello" }] };

/**
 * @param {{client: string, url: string}} event
 * @returns {Promise<string>}
 */
export async function handler({ client, url }) {
  const options = { baseURL: url, apiKey: "none", maxRetries: 0 };
  if (client === "openai") {
    await new OpenAI(options).chat.completions.create(request);
  } else if (client === "anthropic") {
    await new Anthropic(options).messages.create(request);
  } else {
    await axios.post(url);
  }
  return "done";
}
