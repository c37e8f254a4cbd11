// Whether the server can be used, above the composer: it shows a fault for as long as it lasts.

import { byId, pause, say } from "./dom.js";

const PROBE_EVERY_MS = 3000;
const PATIENCE_MS = 10_000;
const FAULTS = {
  gone: "The server cannot be reached. This page keeps trying.",
  stalled: "The server has stopped answering. This page keeps waiting for it.",
  dead: "The server's engine has stopped, and must be restarted. Its log says why.",
};

/** A failure of the connection, not of the request. */
export class ServerFault extends Error {}

let fault = null;
let offer = null;
let heardAt = 0;

function show() {
  byId("connection").hidden = !fault && !offer;
  say("connection-text", FAULTS[fault] ?? offer?.text ?? "");
  say("connection-remedy", fault ? "" : (offer?.label ?? ""));
  byId("connection-remedy").onclick = offer?.action;
}

/** Something that only the user can mend: `{ text, label, action }`, or null once it is. */
export function offerRemedy(given) {
  offer = given;
  show();
}

/** `kind` is a key of FAULTS. Returns an error to throw. */
export function noteFault(kind) {
  fault = kind;
  show();
  return new ServerFault(FAULTS[kind]);
}

export const noteLife = () => (heardAt = performance.now());

export async function watchServer(onBack) {
  for (;;) {
    await pause(PROBE_EVERY_MS);
    if (document.hidden) continue;
    const asked = performance.now();
    const probe = new AbortController();
    const timer = setTimeout(() => probe.abort(), PATIENCE_MS);
    const status = (await fetch("health", { cache: "no-store", signal: probe.signal }).catch(() => null))?.status;
    clearTimeout(timer);
    if (probe.signal.aborted) {
      if (heardAt < asked) noteFault("stalled"); // else the page's own streams may fill the browser's connections
    } else if (!status || status > 500) {
      noteFault(status === 503 ? "dead" : "gone");
    } else if (fault) {
      fault = null;
      show();
      onBack();
    }
  }
}
