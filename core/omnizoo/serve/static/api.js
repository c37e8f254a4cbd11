// The server's routes. Paths are relative, so that the page also works under a proxy's prefix.

import { noteFault, noteLife, offerRemedy, ServerFault } from "./connection.js";
import { askForKey, storedKey } from "./key.js";

const NO_KEY = "This server needs an API key.";

/** Only what the user asked for may open the key's dialog, so a request made `unasked` does not. */
async function request(path, body, signal, unasked = false) {
  const isForm = body instanceof FormData; // whose type the browser sets, with its boundary
  for (;;) {
    const key = storedKey();
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: {
        ...(!isForm && { "Content-Type": "application/json" }),
        ...(key && { Authorization: `Bearer ${key}` }),
      },
      body: isForm ? body : body && JSON.stringify(body),
      signal,
    }).catch((error) => {
      throw signal?.aborted ? error : noteFault("gone");
    });
    noteLife();
    if (response.ok) return response;
    if (response.status !== 401) {
      const message = (await response.json().catch(() => null))?.error?.message;
      if (response.status > 500 && !message) throw noteFault("gone"); // a proxy's answer
      throw new Error(message ?? `The server answered with status ${response.status}.`);
    }
    if (key === storedKey() && (unasked || !(await enterKey()))) {
      offerRemedy({ text: NO_KEY, label: "Enter the key", action: enterKey });
      throw new ServerFault(NO_KEY);
    }
  }
}

async function enterKey() {
  if (!(await askForKey())) return false;
  offerRemedy(null);
  dispatchEvent(new Event("key-given"));
  return true;
}

export const getJson = async (path, unasked) => (await request(path, null, null, unasked)).json();

/** For a chat request: its `count` of tokens, what each of its `files` costs, and `warnings`. */
export const countTokens = async (body) => (await request("page/count", body, null, true)).json();

export const parseMarkdown = async (text) => (await request("page/markdown", { text }, null, true)).json();

export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  yield* events(await request("v1/chat/completions", streamed, signal));
}

/** Yields pieces of the text as `delta`, and `warnings`. Subtitles are not streamed, and come as one piece. */
export async function* streamTranscription({ task, ...fields }, signal) {
  const form = new FormData();
  const stream = !fields.response_format;
  for (const [name, value] of Object.entries({ ...fields, stream })) form.append(name, value);
  const response = await request(`v1/audio/${task === "translate" ? "translations" : "transcriptions"}`, form, signal);
  if (stream) yield* events(response);
  else yield { delta: await response.text(), warnings: JSON.parse(response.headers.get("X-Omnizoo-Warnings")) };
}

/** Throws if the stream reports an error or ends early. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer was complete.");
    noteLife();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
