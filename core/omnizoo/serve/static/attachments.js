// The files of the message being written: choosing, dropping, pasting and removing them.

import { byId, element, notice, tokens } from "./dom.js";
import { kindOf, makeItem, preview, release } from "./media.js";

export class Attachments {
  /** Whether a video gets a switch for its sound. */
  offersSound = false;
  #rows = new Map();

  /** `onFiles` gets the files that the user offers, and `onChange` runs whenever `items` changes. */
  constructor({ onFiles, onChange }) {
    this.onChange = onChange;
    const picker = byId("files");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      onFiles([...picker.files]);
      picker.value = "";
    };
    const take = (event, transfer) => {
      document.body.classList.remove("dropping");
      if (!transfer.files.length) return;
      event.preventDefault();
      onFiles([...transfer.files]);
    };
    document.addEventListener("paste", (event) => take(event, event.clipboardData));
    document.addEventListener("drop", (event) => take(event, event.dataTransfer));
    document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
    document.addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.add("dropping");
    });
  }

  get items() {
    return [...this.#rows.keys()];
  }

  /** Adds the files of these `kinds`, and returns the others. */
  addFiles(files, kinds) {
    const isTaken = (file) => kinds.includes(kindOf(file));
    this.add(files.filter(isTaken).map((file) => makeItem(file)));
    return files.filter((file) => !isTaken(file));
  }

  add(items) {
    for (const item of items) this.#rows.set(item, this.#row(item));
    byId("attachments").append(...this.#rows.values());
    this.onChange();
  }

  takeAll() {
    const items = this.items;
    this.#rows.clear();
    byId("attachments").replaceChildren();
    return items;
  }

  /** With neither `count` nor `error`, the item is being counted. */
  showCost(item, { count = null, warnings = [], error }) {
    item.tokens = count;
    const row = this.#rows.get(item);
    if (!row) return;
    row.querySelector(".cost").textContent = count !== null ? tokens(count) : error ? "Not counted" : "Counting…";
    row.querySelectorAll("p").forEach((old) => old.remove());
    row.append(...warnings.map((text) => notice("warning", text)), ...(error ? [notice("error", error)] : []));
  }

  #row(item) {
    const label = element("span", { className: "thumbnail" }, item.kind);
    const onclick = () => {
      this.#rows.get(item).remove();
      this.#rows.delete(item);
      release(item);
      byId("message").focus();
      this.onChange();
    };
    return element(
      "li",
      {},
      item.kind === "audio" ? label : preview(item, { className: "thumbnail", alt: "" }, label),
      element(
        "div",
        {},
        element("div", { className: "file-name" }, item.name),
        element("div", { className: "cost quiet" }, "Counting…"),
      ),
      element("button", { type: "button", ariaLabel: `Remove ${item.name}`, onclick }, "×"),
      ...(item.kind === "video" && this.offersSound ? [this.#soundSwitch(item)] : []),
    );
  }

  #soundSwitch(item) {
    const onchange = ({ target }) => {
      item.useAudio = target.checked;
      this.onChange();
    };
    const ariaLabel = `Use the sound of ${item.name}`;
    const box = element("input", { type: "checkbox", role: "switch", checked: item.useAudio, ariaLabel, onchange });
    return element("label", { className: "switch" }, box, "Use the sound");
  }
}
