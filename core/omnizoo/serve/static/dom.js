// Building elements. Strings always become text nodes, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** `level` is "warning" or "error". */
export const notice = (level, text) => element("p", { className: level }, text);

export const tokens = (count) => `${count.toLocaleString("en")} ${count === 1 ? "token" : "tokens"}`;

export const mebibytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(3))} MiB`;

export const button = (text, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, text);

/** Shows `text` in the element with this id, or hides the element if there is none. */
export function say(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== text) byId(id).textContent = text; // a screen reader would repeat it
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

const DOUBLE_CLICK = { milliseconds: 500, pixels: 16 };

/** The second click of a double click must not press a button that has just taken the first one's place. */
export function ignoreSecondClicks() {
  let first;
  const isSecond = (event) =>
    first &&
    Math.hypot(event.x - first.event.x, event.y - first.event.y) < DOUBLE_CLICK.pixels &&
    (event.detail > 1 || event.timeStamp - first.event.timeStamp < DOUBLE_CLICK.milliseconds);
  const check = (event) => {
    const pressed = event.target.closest?.("button");
    if (!pressed || !event.detail) return; // a key press has no detail
    if (isSecond(event) && pressed !== first.pressed) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      first = { event, pressed };
    }
  };
  document.addEventListener("click", check, { capture: true });
  // Nor may it take the focus from where the first one has put it.
  document.addEventListener("mousedown", (event) => isSecond(event) && event.preventDefault());
}
