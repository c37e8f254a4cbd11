// The server's routes. Paths are relative, so that the page also works under a proxy's prefix.

import { askForKey, storedKey } from "./key.js";

async function request(path, body, signal) {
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
    }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const answer = await response.json().catch(() => null);
      throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (key === storedKey() && !(await askForKey())) throw new Error("This server needs an API key.");
  }
}

export const getJson = async (path) => (await request(path)).json();

/** Resolves to the prompt's `count` of tokens, and its `warnings`. */
export const tokenize = async (body, signal) => (await request("tokenize", body, signal)).json();

export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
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
