// With a model that only transcribes: each recording, and its text below it.

import { explain } from "./advice.js";
import { streamTranscription } from "./api.js";
import { ServerFault } from "./connection.js";
import { mebibytes } from "./dom.js";
import { kindOf, makeItem, objectUrl, release } from "./media.js";
import { AnswerView, clearTranscript, newAnswer, showQuestion } from "./transcript.js";

export class Transcriber {
  /** As a chat's. An answer also has the name to `saveAs`. */
  turns = [];
  #running = new Set();
  #items = [];
  #onChange;

  /** `onChange` is told whether any transcription runs. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  restore(turn) {
    this.#finish(turn, this.#add(turn), turn.answer.facts ?? ["Cut short when the page was left"]);
  }

  /** Several may run at once. A failure is shown in the place of its text. */
  async transcribe(file, fields, maxBytes) {
    const running = new AbortController();
    const item = { ...makeItem(file), kind: kindOf(file) === "video" ? "video" : "audio" };
    const saveAs = `${file.name.replace(/\.[^.]*$/, "")}.${fields.response_format ?? "txt"}`;
    const turn = { question: { text: "", items: [item] }, answer: { ...newAnswer(), saveAs } };
    const view = this.#add(turn);
    const reworded = (message) => explain(message.replace(/^audio( \d+)?: /, `audio 0 (${item.name}): `), [item]).text;
    let facts = [];
    try {
      if (file.size > maxBytes) {
        this.turns.pop(); // nor is it kept
        // A browser would upload all of it before it read the server's refusal.
        throw new Error(
          `${file.name} is larger than the ${mebibytes(maxBytes)} that this server takes. Cut it into parts.`,
        );
      }
      this.#onChange(this.#running.add(running).size > 0);
      for await (const event of streamTranscription({ ...fields, file }, running.signal)) {
        if (event.delta) view.append(event.delta);
        if (event.duration) view.showProgress(event.seconds_done / event.duration);
        for (const warning of event.warnings ?? []) view.tell("warning", reworded(warning));
        this.#onChange(true);
      }
      if (!turn.answer.text) facts = ["No speech was found"];
    } catch (error) {
      if (running.signal.aborted) facts = ["Stopped"];
      else
        view.tell(
          "error",
          error instanceof ServerFault ? "The server did not take it. Give it again." : reworded(error.message),
        );
    }
    this.#finish(turn, view, facts);
    this.#running.delete(running);
    this.#onChange(this.#running.size > 0);
  }

  stop() {
    for (const running of this.#running) running.abort();
  }

  clear() {
    this.stop();
    this.#items.splice(0).forEach(release);
    this.turns = [];
    clearTranscript();
  }

  #add(turn) {
    this.turns.push(turn);
    this.#items.push(...turn.question.items);
    showQuestion(turn.question);
    return new AnswerView(turn.answer, { isMarkdown: false });
  }

  #finish({ answer: { text, saveAs } }, view, facts) {
    view.finish(facts);
    if (!text) return;
    this.#items.push({ file: new Blob([text], { type: "text/plain" }) });
    view.offerFile(saveAs, objectUrl(this.#items.at(-1)));
  }
}
