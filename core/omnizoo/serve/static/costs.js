// What the message being written will cost in tokens, as the server counts it.

import { tokenize } from "./api.js";
import { byId, tokens } from "./dom.js";
import { toMessage } from "./media.js";

const counted = new WeakMap();
let counting = new AbortController();

/** An item's cost is what it adds to a message, markers included. Each is uploaded once for each choice of options. */
export async function showCosts(attachments, { prompt, parts }, contextLength) {
  counting.abort();
  const { signal } = (counting = new AbortController());
  const settings = (item) => JSON.stringify([prompt, parts, item.useAudio]);
  const count = async (items) =>
    tokenize({ ...prompt, messages: [await toMessage({ role: "user", text: "?", items }, parts)] }, signal);
  const items = attachments.items;
  const stale = items.filter((item) => counted.get(item) !== settings(item));
  for (const item of stale) {
    counted.delete(item);
    attachments.showCost(item, {});
  }
  showTotal([], contextLength);
  let bare;
  for (const item of stale) {
    try {
      bare ??= await count([]);
      const whole = await count([item]);
      if (signal.aborted) return;
      attachments.showCost(item, { count: whole.count - bare.count, warnings: whole.warnings ?? [] });
      counted.set(item, settings(item));
    } catch (error) {
      if (signal.aborted) return;
      attachments.showCost(item, { error: error.message });
    }
  }
  showTotal(items, contextLength);
}

/** For items that come back to the composer, whose rows are new. */
export const forgetCosts = (items) => items.forEach((item) => counted.delete(item));

function showTotal(items, contextLength) {
  const total = items.reduce((sum, item) => sum + item.tokens, 0);
  const isKnown = items.length > 0 && items.every((item) => item.tokens !== null);
  byId("total").textContent = isKnown ? `${total.toLocaleString("en")} of ${tokens(contextLength)}` : "";
  byId("total").classList.toggle("over", total >= contextLength);
}
