// The conversation: its turns, and the one answer that may be under way.

import { explain } from "./advice.js";
import { streamChat } from "./api.js";
import { chatRequest, newId, release } from "./media.js";
import { AnswerView, clearTranscript, newAnswer, showQuestion, Stopwatch } from "./transcript.js";

const ENDINGS = { length: "Cut at the token limit", loop: "Ended in a loop", abort: "Stopped by the server" };
const SAVE_EVERY_MS = 500;

export const hasBegun = ({ answer }) => Boolean(answer.text || answer.thoughts);

export class Chat {
  /** Each is `{ question, answer }`, as the store keeps it. */
  turns = [];
  /** During a retry, the turn that stays if no answer comes. */
  replaced = null;
  #views = new WeakMap();
  #running = new AbortController();
  #isSpoken = false;
  #player;
  #on;

  /** `on` has the handlers `change`, `retry` and `edit`. */
  constructor(player, on) {
    this.#player = player;
    this.#on = on;
  }

  get items() {
    return this.turns.flatMap((turn) => turn.question.items);
  }

  restore(turn) {
    this.#finish(turn, this.#add(turn), turn.answer.facts ?? ["Cut short when the page was left"]);
  }

  /** Resolves to "answered", "cleared" or "stopped". One that is stopped or fails before any answer leaves no trace. */
  async ask(question, options) {
    const { signal } = (this.#running = new AbortController());
    this.#player.stop();
    this.#isSpoken = Boolean(options.speech);
    if (this.#isSpoken) this.#player.wake();
    const earlier = [...this.turns];
    const turn = { question, answer: newAnswer() };
    const view = this.#add(turn);
    const [items, speech, stopwatch] = [this.items, [], new Stopwatch()];
    const saving = setInterval(this.#on.change, SAVE_EVERY_MS);
    this.#on.change();
    let ending, failure;
    try {
      for await (const chunk of streamChat(await chatRequest(earlier, question, options), signal)) {
        signal.throwIfAborted(); // chunks that had already arrived must not sound after Stop
        const choice = chunk.choices?.[0];
        const { content, audio, reasoning } = choice?.delta ?? {};
        if (reasoning) view.think(reasoning);
        if (content || audio?.transcript) view.append(content || audio.transcript);
        if (audio?.data) {
          view.heard();
          speech.push(audio.data);
          if (this.#isSpoken) this.#player.enqueue(audio.data);
        }
        ending = choice?.stop_reason === "repetition_detected" ? "loop" : (choice?.finish_reason ?? ending);
        for (const warning of chunk.warnings ?? []) view.tell("warning", explain(warning, items).text);
        stopwatch.note(chunk.usage);
      }
    } catch (error) {
      failure = error;
    }
    clearInterval(saving);
    const isCleared = !this.turns.includes(turn);
    if (isCleared || (failure && !hasBegun(turn))) {
      view.finish([]);
      if (isCleared) return "cleared";
      this.takeLast();
      if (signal.aborted) return "stopped";
      throw failure;
    }
    if (failure && !signal.aborted) view.tell("error", explain(failure.message, items).text);
    const isWhole = !failure && ending !== "abort";
    if (speech.length) turn.answer.speech = { id: newId(), file: new Blob([speech.join("\n")]), isWhole };
    this.#finish(
      turn,
      view,
      [failure && signal.aborted ? "Stopped" : ENDINGS[ending], ...stopwatch.facts].filter(Boolean),
    );
    return "answered";
  }

  /** The last turn is put back if no answer comes. */
  async retry(options) {
    const old = (this.replaced = this.takeLast());
    let outcome;
    try {
      outcome = await this.ask(old.question, options);
    } finally {
      this.replaced = null;
      if (outcome !== "answered" && outcome !== "cleared") this.restore(old);
    }
  }

  takeLast() {
    this.#player.stop();
    const turn = this.turns.pop();
    const { shown, view } = this.#views.get(turn);
    shown.remove();
    view.node.remove();
    return turn;
  }

  /** For answers that stood unparsed while the server was away. */
  redraw() {
    for (const turn of this.turns) this.#views.get(turn).view.draw();
  }

  stop() {
    this.#running.abort();
    this.#player.stop();
  }

  /** The answer under way goes on in silence, and can be replayed in full. */
  stopSpeaking() {
    this.#isSpoken = false;
    this.#player.stop();
  }

  clear() {
    this.stop();
    this.items.forEach(release);
    this.turns = [];
    this.replaced = null;
    clearTranscript();
  }

  #add(turn) {
    const views = { shown: showQuestion(turn.question), view: new AnswerView(turn.answer, { isMarkdown: true }) };
    this.turns.push(turn);
    this.#views.set(turn, views);
    return views.view;
  }

  #finish({ answer: { speech, text } }, view, facts) {
    view.finish(facts);
    view.offer("Retry", this.#on.retry, "last");
    view.offer("Edit", this.#on.edit, "last");
    if (text && navigator.clipboard) view.offer("Copy", () => navigator.clipboard.writeText(text.trim()));
    if (speech) view.offer(speech.isWhole ? "Replay" : "Replay the part that was spoken", () => this.#replay(speech));
  }

  async #replay({ file }) {
    this.#player.wake();
    const pieces = (await file.text()).split("\n");
    this.stopSpeaking();
    for (const piece of pieces) this.#player.enqueue(piece);
  }
}
