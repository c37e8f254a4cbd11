// The API key, asked for when the server wants one and kept for this tab.

import { byId } from "./dom.js";
import { remembered } from "./store.js";

const key = remembered("sessionStorage", "omnizoo-api-key");
let asking = null;

export const storedKey = key.get;

/** Resolves to whether a key was given. Requests that are refused together share one question. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    const input = byId("key");
    byId("key-refused").hidden = storedKey() === null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "given";
      if (given) key.set(input.value.trim());
      input.value = "";
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}
