// The conversation on screen. What the model writes only ever becomes text nodes.

import { button, byId, element, notice, tokens } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { costInWords, isPdf, preview } from "./media.js";

const NEAR_THE_END_PX = 60;
const LONG_SILENCE_SECONDS = 15;
const scroller = byId("scroller");
const captions = new WeakMap();
let isFollowing = true;
let lastTop = 0;

// The end stays in view whatever grows or shrinks, a phone's keyboard too, until the reader scrolls up.
function follow() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}
const resizes = new ResizeObserver(follow);
for (const node of [scroller, byId("transcript")]) resizes.observe(node);
scroller.onscroll = () => {
  const { scrollTop: top, scrollHeight, clientHeight } = scroller;
  if (!clientHeight || top === lastTop) return;
  isFollowing =
    scrollHeight - top - clientHeight < (top > lastTop ? NEAR_THE_END_PX : 2) || (isFollowing && top > lastTop);
  lastTop = top;
};

function append(node) {
  isFollowing = true;
  byId("transcript").append(node);
  return node;
}

export const clearTranscript = () => byId("transcript").replaceChildren();

export function showQuestion({ text, items }) {
  const figures = items.map((item) => {
    const label = element("div", { className: "thumbnail" }, isPdf(item) ? "PDF" : item.kind);
    captions.set(item, element("figcaption", { className: "quiet" }));
    showCaption(item);
    return element("figure", {}, preview(item, { alt: item.name, controls: true }, label), captions.get(item));
  });
  const turn = element("article", { className: "turn user", ariaLabel: "You" });
  if (figures.length) turn.append(element("div", { className: "media" }, ...figures));
  if (text) turn.append(element("p", { className: "text", dir: "auto" }, text));
  return append(turn);
}

/** A sent file keeps its options, yet the model may make it cheaper to fit what follows. */
export function showCaption(item) {
  const { name, useAudio, options = {}, cost, sentTokens, notices = [], failure } = item;
  const facts = [name, useAudio && "with sound", ...Object.entries(options).map(([key, value]) => `${key} ${value}`)];
  if (cost) facts.push(costInWords(item) + (cost.tokens === sentTokens ? "" : ` from now on, ${sentTokens} when sent`));
  const caption = Object.assign(captions.get(item), { textContent: facts.filter(Boolean).join(" · ") });
  caption.classList.toggle("at-fault", Boolean(failure) || notices.some(({ level }) => level === "error"));
}

/** An answer as the store keeps it. Its `facts` stay null until it has ended. */
export const newAnswer = () => ({ text: "", thoughts: "", notices: [], facts: null });

export class AnswerView {
  #answer;
  #thoughtsBody = element("p", { dir: "auto" });
  #thoughtsBox = element("details", { className: "thoughts" }, element("summary", {}, "Thoughts"), this.#thoughtsBody);
  #body = element("div", { className: "text", dir: "auto" });
  #markdown;
  #silence = element("p", { className: "quiet", hidden: true });
  #progress = element("progress", { ariaLabel: "Heard so far", hidden: true });
  #actions = element("div", { className: "actions" });
  #heardAt = performance.now();
  #clock;
  #frame;

  /** It shows `answer`, and writes into it whatever is added. */
  constructor(answer, { isMarkdown }) {
    this.#answer = answer;
    this.#markdown = isMarkdown ? new MarkdownView(this.#body) : null;
    this.#thoughtsBox.open = !answer.text;
    const properties = { className: "turn answer", ariaLabel: "Answer", ariaBusy: "true" };
    this.node = append(element("article", properties, this.#body, this.#progress, this.#silence));
    for (const { level, text } of answer.notices) this.node.append(notice(level, text));
    this.#clock = setInterval(() => this.#showSilence(), 1000);
  }

  /** Thoughts stand open above the answer until it begins. */
  think(text) {
    this.#answer.thoughts += text;
    this.heard();
  }

  append(text) {
    if (!this.#answer.text) this.#thoughtsBox.open = false;
    this.#answer.text += text;
    this.heard();
  }

  heard() {
    this.#heardAt = performance.now();
    this.#silence.hidden = true;
    // Once a frame: laying out every token of a fast stream would leave no time to handle Stop.
    this.#frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = undefined;
    const { text, thoughts } = this.#answer;
    if (thoughts && !this.#thoughtsBox.parentNode) this.node.prepend(this.#thoughtsBox);
    if (this.#thoughtsBody.textContent !== thoughts) this.#thoughtsBody.textContent = thoughts;
    if (!this.#markdown) this.#body.textContent = text.trimStart();
    else if (text.trim()) this.#markdown.show(text.trimStart());
  }

  #showSilence() {
    const seconds = Math.floor((performance.now() - this.#heardAt) / 1000);
    this.#silence.hidden = seconds < LONG_SILENCE_SECONDS;
    this.#silence.textContent = `Nothing has come for ${seconds} s. Large files and a busy server take time.`;
  }

  tell(level, text) {
    if (this.#answer.notices.some((known) => known.text === text)) return;
    this.#answer.notices.push({ level, text });
    this.node.append(notice(level, text));
  }

  /** `value` runs from 0 to 1. */
  showProgress(value) {
    Object.assign(this.#progress, { value, hidden: false });
    this.heard();
  }

  finish(facts) {
    this.#answer.facts = facts;
    clearInterval(this.#clock);
    this.draw();
    this.#progress.remove();
    this.#silence.remove();
    this.node.ariaBusy = "false";
    const line = facts.map((fact) => fact.replaceAll(" ", "\u00a0")).join(" · ");
    this.node.append(element("p", { className: "speed quiet" }, line), this.#actions);
  }

  /** Actions of the class "last" are shown for the last answer only. */
  offer(text, onclick, className = "") {
    this.#actions.append(button(text, onclick, { className }));
  }

  offerFile(download, href) {
    this.#actions.append(element("a", { download, href }, `Save ${download}`));
  }
}

const LEAST_TIMED = { tokens: 8, seconds: 0.25 };

/** Times an answer's tokens as this browser sees them, so with the network. */
export class Stopwatch {
  #started = performance.now();
  #wait;
  #first;
  #last;

  /** Only a chunk that brings tokens counts, since speech goes on after the last of them. */
  note(usage) {
    this.#wait ??= `first after ${((performance.now() - this.#started) / 1000).toFixed(2)} s`;
    if (!(usage?.completion_tokens > (this.#last?.completion_tokens ?? 0))) return;
    this.#last = { ...usage, at: performance.now() };
    this.#first ??= this.#last;
  }

  /** A short answer comes in a burst, whose speed would mean nothing. */
  get facts() {
    const [first, last] = [this.#first, this.#last];
    if (!first) return this.#wait ? [this.#wait] : [];
    const [count, seconds] = [last.completion_tokens - first.completion_tokens, (last.at - first.at) / 1000];
    return [
      `${tokens(last.prompt_tokens)} in, ${last.completion_tokens.toLocaleString("en")} out`,
      this.#wait,
      ...(count >= LEAST_TIMED.tokens && seconds >= LEAST_TIMED.seconds
        ? [`${(count / seconds).toFixed(1)} tokens/s`]
        : []),
    ];
  }
}
