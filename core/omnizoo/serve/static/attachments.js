// The files of the message being written: choosing, dropping, pasting and removing them.

import { button, byId, element, notice } from "./dom.js";
import { costInWords, isPdf, preview, release } from "./media.js";

export class Attachments {
  /** Whether a video gets a switch for its sound. */
  offersSound = false;
  #rows = new Map();

  /** `onFiles` gets the files that the user offers, and `onChange` runs whenever the user changes `items`. */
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
      if (event.type === "paste") pasteText(transfer);
      onFiles([...transfer.files]);
    };
    document.addEventListener("paste", (event) => event.target.matches?.("input") || take(event, event.clipboardData));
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

  add(items) {
    for (const item of items) {
      delete item.cost;
      delete item.options;
      byId("attachments").append(this.#rows.set(item, this.#row(item)).get(item));
    }
    this.show();
  }

  takeAll() {
    const items = this.items;
    this.#rows.clear();
    byId("attachments").replaceChildren();
    return items;
  }

  /** An item's `cost` is undefined while it is being counted, and false if that failed. */
  show() {
    for (const [item, row] of this.#rows) {
      const { cost, notices = [], failure } = item;
      const said = failure ? [{ level: "error", text: failure }] : notices;
      const unknown = cost === false ? "Not counted" : "Counting…";
      row.querySelector(".cost").textContent = cost ? costInWords(item) : unknown;
      row.querySelector(".seen").textContent = cost?.size ? ` · seen at ${cost.size.join("×")}` : "";
      row.querySelectorAll("p").forEach((old) => old.remove());
      row.append(...said.map(({ level, text }) => notice(level, text)));
      row.classList.toggle(
        "at-fault",
        said.some(({ level }) => level === "error"),
      );
    }
  }

  #row(item) {
    const label = element("span", { className: "thumbnail" }, isPdf(item) ? "PDF" : item.kind);
    const remove = () => {
      this.#rows.get(item).remove();
      this.#rows.delete(item);
      release(item);
      byId("message").focus();
      this.onChange();
    };
    const facts = [element("span", { className: "cost" }), element("span", { className: "seen" })];
    return element(
      "li",
      {},
      item.kind === "image" ? preview(item, { className: "thumbnail", alt: "" }, label) : label,
      element(
        "div",
        {},
        element("div", { className: "file-name" }, item.name),
        element("div", { className: "quiet" }, ...facts),
      ),
      button("×", remove, { ariaLabel: `Remove ${item.name}` }),
      item.kind === "image" ? "" : preview(item, { controls: true, playsInline: true, ariaLabel: `Play ${item.name}` }),
      item.kind === "video" && this.offersSound ? this.#soundSwitch(item) : "",
    );
  }

  #soundSwitch(item) {
    const onchange = ({ target }) => {
      Object.assign(item, { useAudio: target.checked, cost: undefined, failure: undefined });
      this.show();
      this.onChange();
    };
    const ariaLabel = `Use the sound of ${item.name}`;
    const box = element("input", { type: "checkbox", role: "switch", checked: item.useAudio, ariaLabel, onchange });
    return element("label", { className: "switch" }, box, "Use the sound");
  }
}

/** The text that comes with pasted files, unless it only names them, as a file manager's does. */
function pasteText(transfer) {
  const text = transfer.getData("text/plain");
  const isName = (line) => [...transfer.files].some(({ name }) => line.trim().split(/[\\/]/).at(-1) === name);
  if (
    text
      .trim()
      .split("\n")
      .every((line) => !line || isName(line))
  )
    return;
  const message = byId("message");
  message.setRangeText(text, message.selectionStart, message.selectionEnd, "end");
  message.dispatchEvent(new Event("input"));
}
