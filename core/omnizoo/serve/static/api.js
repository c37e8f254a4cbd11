// The server's routes. Paths are relative, so that the page also works under a proxy's prefix.

import { askForKey, storedKey } from "./key.js";

async function request(path, body, signal) {
  for (;;) {
    const key = storedKey();
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: body && JSON.stringify(body),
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

/** Yields a streamed answer's chunks. Throws if the stream reports an error or ends early. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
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
