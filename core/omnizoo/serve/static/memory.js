// The engine's memory plan, as a bar and a table.

import { byId, element, tokens } from "./dom.js";

const amount = (bytes) =>
  bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;

export function showMemoryPlan({ memory, max_model_len: contextLength, device, kernels }) {
  const parts = Object.entries(memory.parts).map(([name, bytes], index) => [name, bytes, `part-${index}`]);
  const spare = parts.reduce((left, [, bytes]) => left - bytes, memory.total_bytes);
  for (const [name, bytes, className] of [...parts, ["spare", Math.max(spare, 0), ""]]) {
    const segment = element("span", { className, hidden: bytes === 0 });
    segment.style.flexGrow = bytes;
    byId("memory-bar").append(segment);
    byId("memory-parts").append(element("dt", { className }, name), element("dd", {}, amount(bytes)));
  }
  byId("memory-note").textContent =
    `The cache holds ${tokens(memory.kv_cache_tokens)}, and a chat may have ${contextLength.toLocaleString("en")}. ` +
    `Runs on ${device}, with the ${kernels} kernels.`;
  byId("memory").hidden = false;
}
