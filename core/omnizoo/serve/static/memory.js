// The engine's memory plan, as a bar and a table.

import { byId, element, tokens } from "./dom.js";

const amount = (bytes) =>
  bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;

export function showMemoryPlan({ memory, max_model_len: contextLength, device, kernels }) {
  const parts = Object.entries(memory.parts).filter(([, bytes]) => bytes > 0);
  const spare = parts.reduce((left, [, bytes]) => left - bytes, memory.total_bytes);
  for (const [index, [name, bytes]] of [...parts, ["spare", Math.max(spare, 0)]].entries()) {
    const [segment, term] = [element("span", { hidden: bytes === 0 }), element("dt", {}, name)];
    // Evenly round the colour wheel, with neighbours also apart in lightness. Only "spare" is grey.
    const colour = `oklch(${index % 2 ? 0.76 : 0.6} 0.11 ${175 + (360 * (index + 1)) / parts.length})`;
    if (index < parts.length) for (const node of [segment, term]) node.style.setProperty("--part", colour);
    segment.style.flexGrow = bytes;
    byId("memory-bar").append(segment);
    byId("memory-parts").append(term, element("dd", {}, amount(bytes)));
  }
  byId("memory-note").textContent =
    `The cache holds ${tokens(memory.kv_cache_tokens)}, and a chat may have ${contextLength.toLocaleString("en")}. ` +
    `Runs on ${device}, with the ${kernels} kernels.`;
  byId("memory").hidden = false;
}
