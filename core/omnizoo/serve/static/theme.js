// Light or dark: the system's choice, unless the user has made one here.

import { byId } from "./dom.js";

const NAME = "omnizoo-theme";

export function setUpTheme() {
  const select = byId("theme");
  document.documentElement.dataset.theme = select.value = localStorage.getItem(NAME) ?? "system";
  select.onchange = () => localStorage.setItem(NAME, (document.documentElement.dataset.theme = select.value));
}
