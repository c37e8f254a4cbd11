// The conversation on screen. What the model writes is only ever appended as text.

import { byId, element, notice, tokens } from "./dom.js";
import { preview } from "./media.js";

const NEAR_THE_END_PX = 60;

/** Makes a change, and follows it down unless the reader has scrolled away. */
function following(change, always = false) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  change();
  if (atEnd || always) scroller.scrollTop = scroller.scrollHeight;
}

export const clearTranscript = () => byId("transcript").replaceChildren();

export function showQuestion({ text, items }) {
  const figures = items.map((item) => {
    const facts = [item.name, item.useAudio && "with sound", item.tokens !== null && tokens(item.tokens)];
    const caption = facts.filter(Boolean).join(" · ");
    const shown = preview(item, { alt: item.name, controls: true, onload: () => following(() => {}, true) });
    return element("figure", {}, shown, element("figcaption", { className: "quiet" }, caption));
  });
  const turn = element("article", { className: "turn user", ariaLabel: "You" });
  if (figures.length) turn.append(element("div", { className: "media" }, ...figures));
  if (text) turn.append(element("p", { className: "text", dir: "auto" }, text));
  following(() => byId("transcript").append(turn), true);
  return turn;
}

export class AnswerView {
  text = "";
  thoughts = "";
  #thoughtsBody = element("p", { dir: "auto" });
  #thoughtsBox = element("details", { className: "thoughts", open: true }, element("summary", {}, "Thoughts"));
  #body = element("p", { className: "text", dir: "auto" });
  #progress = element("progress", { ariaLabel: "Heard so far" });
  #notices = new Set();
  #started = performance.now();
  #firstText;
  #lastText;
  #frame;

  constructor() {
    this.node = element("article", { className: "turn answer", ariaLabel: "Answer", ariaBusy: "true" }, this.#body);
    following(() => byId("transcript").append(this.node), true);
  }

  /** Thoughts stand open above the answer until it begins. */
  think(text) {
    if (!this.thoughts) {
      this.#thoughtsBox.append(this.#thoughtsBody);
      following(() => this.node.prepend(this.#thoughtsBox));
    }
    this.thoughts += text;
    this.#arrived();
  }

  append(text) {
    if (!this.text) following(() => (this.#thoughtsBox.open = false));
    this.text += text;
    this.#arrived();
  }

  #arrived() {
    this.#lastText = performance.now();
    this.#firstText ??= this.#lastText;
    // Once a frame: laying out every token of a fast stream would leave no time to handle Stop.
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = undefined;
    following(() => {
      if (this.#thoughtsBody.textContent !== this.thoughts) this.#thoughtsBody.textContent = this.thoughts;
      this.#body.textContent = this.text.trimStart();
    });
  }

  tell(level, text) {
    if (!this.#notices.has(text)) following(() => this.node.append(notice(level, text)));
    this.#notices.add(text);
  }

  offerReplay(onclick) {
    following(() => this.node.append(element("button", { type: "button", className: "replay", onclick }, "Replay")));
  }

  offerFile(download, href) {
    following(() => this.node.append(element("a", { className: "replay", download, href }, `Save ${download}`)));
  }

  /** `value` runs from 0 to 1. */
  showProgress(value) {
    this.#progress.value = value;
    if (!this.#progress.parentNode) following(() => this.node.append(this.#progress));
  }

  /** Speeds are as this browser saw them, so they include the network. */
  finish(usage, ending) {
    const facts = ending ? [ending] : [];
    if (usage) facts.push(`${tokens(usage.prompt_tokens)} in, ${usage.completion_tokens.toLocaleString("en")} out`);
    if (this.#firstText) facts.push(`first after ${((this.#firstText - this.#started) / 1000).toFixed(2)} s`);
    if (usage?.completion_tokens > 1 && this.#lastText > this.#firstText) {
      const seconds = (performance.now() - this.#firstText) / 1000;
      facts.push(`${((usage.completion_tokens - 1) / seconds).toFixed(1)} tokens/s`);
    }
    const line = facts.map((fact) => fact.replaceAll(" ", "\u00a0")).join(" · ");
    this.#draw();
    this.#progress.remove();
    this.node.ariaBusy = "false";
    following(() => this.node.append(element("p", { className: "speed quiet" }, line)));
  }
}
