// An answer's Markdown, which the server parses. Its tree can only name these elements, and none of them fetches.

import { parseMarkdown } from "./api.js";
import { element, pause } from "./dom.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code hr em strong s table thead tbody tr th td".split(" "),
);
const LEAST_PAUSE_MS = 80;
const CHARACTERS_PER_MS = 10; // so that even one endless table costs the server a fixed share of its time
const OPEN_BLOCKS = 2; // more text can still join the last block to the one before it

function build(node) {
  if (typeof node === "string") return node;
  const built = element(TAGS.has(node.tag) ? node.tag : "span");
  for (const child of node.children) built.append(build(child));
  if ("value" in node) built.value = node.value;
  if ("align" in node) built.style.textAlign = node.align;
  return node.tag === "table" ? element("div", { className: "wide", tabIndex: 0 }, built) : built;
}

/** Shows a growing text in `node`. Blocks that are complete are neither parsed nor drawn again. */
export class MarkdownView {
  #node;
  #text = "";
  #numClosed = 0;
  #closedLength = 0;
  #isDrawing = false;
  #isPlain = true;

  constructor(node) {
    this.#node = node;
  }

  /** While the server does not parse it, the text stands as it was written. */
  show(text) {
    this.#text = text;
    if (this.#isPlain) this.#showPlain();
    if (!this.#isDrawing) this.#catchUp();
  }

  async #catchUp() {
    this.#isDrawing = true;
    for (let drawn = null; drawn !== this.#text;) {
      drawn = this.#text;
      const open = drawn.slice(this.#closedLength);
      const overdue = setTimeout(() => this.#showPlain(), 2000);
      await parseMarkdown(open).then(
        (blocks) => this.#draw(blocks, open),
        () => this.#showPlain(),
      );
      clearTimeout(overdue);
      await pause(Math.max(LEAST_PAUSE_MS, open.length / CHARACTERS_PER_MS));
    }
    this.#isDrawing = false;
  }

  #draw(blocks, source) {
    this.#isPlain = false;
    this.#replaceOpen(blocks.map(build));
    if (blocks.length <= OPEN_BLOCKS) return;
    const lineEnds = [...source.matchAll(/\r\n?|\n/g)];
    const end = lineEnds[blocks.at(-OPEN_BLOCKS).line - 1];
    this.#closedLength += end.index + end[0].length;
    this.#numClosed += blocks.length - OPEN_BLOCKS;
  }

  #showPlain() {
    this.#isPlain = true;
    this.#replaceOpen([element("p", {}, this.#text.slice(this.#closedLength))]);
  }

  #replaceOpen(nodes) {
    while (this.#node.childNodes.length > this.#numClosed) this.#node.lastChild.remove();
    for (const node of nodes) this.#node.append(Object.assign(node, { dir: "auto" }));
  }
}
