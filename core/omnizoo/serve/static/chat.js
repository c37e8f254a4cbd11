// The conversation: its turns, and the one answer that may be under way.

import { streamChat } from "./api.js";
import { release, toMessage } from "./media.js";
import { AnswerView, clearTranscript, showQuestion } from "./transcript.js";

export class Chat {
  #turns = [];
  #running = new AbortController();
  #isSpoken = false;
  #player;

  constructor(player) {
    this.#player = player;
  }

  /** Resolves to whether the question was kept: one that is stopped or fails before any answer leaves no trace. */
  async ask(question, options) {
    const { signal } = (this.#running = new AbortController());
    this.#player.stop();
    this.#isSpoken = Boolean(options.speech);
    if (this.#isSpoken) this.#player.wake();
    const turns = this.#turns;
    const shown = showQuestion(question);
    const answer = new AnswerView();
    const speech = [];
    let usage, ending;
    try {
      const messages = await Promise.all([...turns, question].map((turn) => toMessage(turn, options.parts)));
      const body = { ...options.answer, ...options.prompt, ...options.speech, messages };
      for await (const chunk of streamChat(body, signal)) {
        signal.throwIfAborted(); // chunks that had already arrived must not sound after Stop
        const choice = chunk.choices?.[0];
        const { content, audio, reasoning } = choice?.delta ?? {};
        if (reasoning) answer.think(reasoning);
        if (content || audio?.transcript) answer.append(content || audio.transcript);
        if (audio?.data) {
          speech.push(audio.data);
          if (this.#isSpoken) this.#player.enqueue(audio.data);
        }
        if (choice?.finish_reason === "length") ending = "Cut at the token limit";
        if (choice?.finish_reason === "abort") ending = "Stopped by the server";
        for (const warning of chunk.warnings ?? []) answer.tell("warning", warning);
        usage = chunk.usage ?? usage;
      }
    } catch (error) {
      if (!answer.text && !answer.thoughts) {
        this.#player.stop();
        shown.remove();
        answer.node.remove();
        if (signal.aborted) return false;
        throw error;
      }
      if (signal.aborted) ending = "Stopped";
      else answer.tell("error", error.message);
    }
    answer.finish(usage, ending);
    if (speech.length) answer.offerReplay(() => this.#replay(speech));
    turns.push(question, { role: "assistant", text: answer.text.trimStart(), reasoning: answer.thoughts });
    return true;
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

  #replay(speech) {
    this.stopSpeaking();
    this.#player.replay(speech);
  }

  clear() {
    this.stop();
    this.#turns.flatMap((turn) => turn.items ?? []).forEach(release);
    this.#turns = [];
    clearTranscript();
  }
}
