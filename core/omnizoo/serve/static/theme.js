// Light or dark: the system's choice, unless the user has made one here.

import { byId } from "./dom.js";
import { remembered } from "./store.js";

const theme = remembered("localStorage", "omnizoo-theme");

export function setUpTheme() {
  const select = byId("theme");
  document.documentElement.dataset.theme = select.value = theme.get() ?? "system";
  select.onchange = () => theme.set((document.documentElement.dataset.theme = select.value));
}
