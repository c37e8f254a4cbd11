// The tokens of the request that Send would make, as the server counts them.

import { explain, tooLong } from "./advice.js";
import { countTokens } from "./api.js";
import { ServerFault } from "./connection.js";
import { byId, notice, pause, tokens } from "./dom.js";
import { chatRequest, optionsOf, withContent } from "./media.js";

const BETWEEN_COUNTS_MS = 150;
const BEFORE_UPLOADING_AGAIN_MS = 800;

export class Costs {
  #next;
  #onCounted;
  /** For each item, the options with which the server has it under its id. */
  #uploaded = new WeakMap();
  #numChanges = 0;
  #isCounting = false;

  /** `next` gives what would be sent now, or null. `onCounted` runs once items have their `cost` and `notices`. */
  constructor(next, onCounted) {
    this.#next = next;
    this.#onCounted = onCounted;
  }

  /** One count runs at a time, and the last is always of the last change. */
  async update() {
    this.#numChanges++;
    byId("total").ariaBusy = "true";
    if (this.#isCounting) return;
    this.#isCounting = true;
    for (let counted = -1; counted !== this.#numChanges; await pause(BETWEEN_COUNTS_MS)) {
      counted = this.#numChanges;
      const request = this.#next();
      // The server cannot recall a clip with its sound, so that waits for a pause in the typing.
      if (request?.items.some((item) => item.useAudio && item.cost)) await pause(BEFORE_UPLOADING_AGAIN_MS);
      if (counted !== this.#numChanges) continue;
      const result = request && (await this.#count(request).catch((error) => ({ error })));
      if (outline(request) === outline(this.#next())) this.#show(request, result);
      byId("total").ariaBusy = String(counted !== this.#numChanges);
    }
    this.#isCounting = false;
  }

  /** A file is uploaded once for each choice of options, and from then on named by its `uuid`. */
  async #count(request) {
    const { turns, question, options, items } = request;
    const hasUnits = items.some((item) => item.useAudio); // which change the options of the others
    const scope = (item) => JSON.stringify([options.prompt, options.speech, optionsOf(item, options.parts), hasUnits]);
    const known = items.filter((item) => !item.useAudio && this.#uploaded.get(item) === scope(item));
    const sourceOf = async (item) => ({
      ...(!item.useAudio && { uuid: item.id }),
      ...(!known.includes(item) && (await withContent(item))),
    });
    try {
      const result = await countTokens(await chatRequest(turns, question, options, sourceOf));
      for (const item of items) this.#uploaded.set(item, scope(item));
      return result;
    } catch (error) {
      if (!known.length || !error.message.includes("uuid is not in the cache")) throw error;
      this.#uploaded = new WeakMap();
      return this.#count(request);
    }
  }

  #show(request, result) {
    const { items = [], question, contextLength } = request ?? {};
    const { count, files = {}, warnings = [], error } = result ?? {};
    const said = warnings.map((message) => ({ level: "warning", ...explain(message, items) }));
    if (error && !(error instanceof ServerFault)) said.push({ level: "error", ...explain(error.message, items) });
    if (count >= contextLength) said.push({ level: "error", text: tooLong(count, contextLength) });
    const once = [...new Map(said.map((entry) => [entry.text, entry])).values()]; // a document's pages say the same
    for (const item of items) {
      item.cost = files[item.name] ?? (question.items.includes(item) ? false : item.cost);
      item.notices = once.filter((entry) => entry.item === item).map(({ level, text }) => ({ level, text }));
    }
    const general = once.filter(({ item, level }) => !item || (level === "error" && !question.items.includes(item)));
    byId("forecast").replaceChildren(...general.map(({ level, text }) => notice(level, text)));
    const figure = error ? "Not counted" : `${count?.toLocaleString("en")} of ${tokens(contextLength ?? 0)}`;
    byId("total").textContent = request ? figure : "";
    byId("total").classList.toggle(
      "over",
      said.some(({ level }) => level === "error"),
    );
    this.#onCounted();
  }
}

/** All of a request but its text. A count that is a few letters behind is still worth showing. */
const outline = (request) =>
  request &&
  JSON.stringify([request.turns.length, request.options, request.items.map(({ id, useAudio }) => [id, useAudio])]);
