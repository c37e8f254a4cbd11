// The conversation: its turns, and the one answer that may be under way.

import { streamChat } from "./api.js";
import { release, toMessage } from "./media.js";
import { AnswerView, clearTranscript, showQuestion } from "./transcript.js";

export class Chat {
  #turns = [];
  #running = new AbortController();

  /** Resolves to whether the question was kept: one that is stopped or fails before any answer leaves no trace. */
  async ask(question, options) {
    const { signal } = (this.#running = new AbortController());
    const turns = this.#turns;
    const shown = showQuestion(question);
    const answer = new AnswerView();
    let usage, ending;
    try {
      const messages = await Promise.all([...turns, question].map((turn) => toMessage(turn, options.parts)));
      for await (const chunk of streamChat({ ...options.answer, ...options.prompt, messages }, signal)) {
        const choice = chunk.choices?.[0];
        if (choice?.delta?.content) answer.append(choice.delta.content);
        if (choice?.finish_reason === "length") ending = "Cut at the token limit";
        if (choice?.finish_reason === "abort") ending = "Stopped by the server";
        for (const warning of chunk.warnings ?? []) answer.tell("warning", warning);
        usage = chunk.usage ?? usage;
      }
    } catch (error) {
      if (!answer.text) {
        shown.remove();
        answer.node.remove();
        if (signal.aborted) return false;
        throw error;
      }
      if (signal.aborted) ending = "Stopped";
      else answer.tell("error", error.message);
    }
    answer.finish(usage, ending);
    turns.push(question, { role: "assistant", text: answer.text.trimStart() });
    return true;
  }

  stop() {
    this.#running.abort();
  }

  clear() {
    this.stop();
    this.#turns.flatMap((turn) => turn.items ?? []).forEach(release);
    this.#turns = [];
    clearTranscript();
  }
}
