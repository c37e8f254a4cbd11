// With a model that only transcribes: each recording, and its text below it.

import { streamTranscription } from "./api.js";
import { kindOf } from "./media.js";
import { AnswerView, clearTranscript, showQuestion } from "./transcript.js";

export class Transcriber {
  #running = new Set();
  #urls = [];
  #onBusy;

  constructor(onBusy) {
    this.#onBusy = onBusy;
  }

  /** Several may run at once. A failure is shown in the place of its text. */
  async transcribe(file, fields, maxBytes) {
    const running = new AbortController();
    this.#running.add(running);
    this.#onBusy(true);
    const item = { name: file.name, kind: kindOf(file) === "video" ? "video" : "audio", tokens: null };
    showQuestion({ items: [{ ...item, previewUrl: this.#urlOf(file) }] });
    const answer = new AnswerView();
    let ending = "";
    try {
      // A browser would upload all of it before it read the server's refusal.
      if (file.size > maxBytes) throw new Error(`It exceeds --max-body-bytes (${maxBytes}). Use omnizoo transcribe.`);
      for await (const event of streamTranscription({ ...fields, file }, running.signal)) {
        if (event.delta) answer.append(event.delta);
        if (event.duration) answer.showProgress(event.seconds_done / event.duration);
        for (const warning of event.warnings ?? []) answer.tell("warning", warning);
      }
      if (!answer.text) ending = "No speech was found";
    } catch (error) {
      if (running.signal.aborted) ending = "Stopped";
      else answer.tell("error", error.message);
    }
    answer.finish(null, ending);
    const name = `${file.name.replace(/\.[^.]*$/, "")}.${fields.response_format ?? "txt"}`;
    if (answer.text) answer.offerFile(name, this.#urlOf(new Blob([answer.text], { type: "text/plain" })));
    this.#running.delete(running);
    this.#onBusy(this.#running.size > 0);
  }

  stop() {
    for (const running of this.#running) running.abort();
  }

  clear() {
    this.stop();
    for (const url of this.#urls.splice(0)) URL.revokeObjectURL(url);
    clearTranscript();
  }

  #urlOf(blob) {
    this.#urls.push(URL.createObjectURL(blob));
    return this.#urls.at(-1);
  }
}
