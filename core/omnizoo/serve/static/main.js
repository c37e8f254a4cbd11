// Joins the page's parts, and handles the composer.

import { getJson } from "./api.js";
import { Attachments } from "./attachments.js";
import { Chat } from "./chat.js";
import { forgetCosts, showCosts } from "./costs.js";
import { byId } from "./dom.js";
import { showMemoryPlan } from "./memory.js";
import { chosenOptions, showOptions } from "./options.js";
import { setUpTheme } from "./theme.js";

const KIND_NAMES = { image: "images", video: "video", audio: "audio" };
const message = byId("message");
const chat = new Chat();
const attachments = new Attachments({ onFiles: reporting(addFiles), onChange: recount });
let info = null;
let connecting = null;
let isBusy = false;

/** `action` as an event handler whose failure is shown above the composer. */
function reporting(action) {
  return async (...given) => {
    byId("problem").hidden = true;
    try {
      await action(...given);
    } catch (error) {
      Object.assign(byId("problem"), { hidden: false, textContent: error.message });
    }
  };
}

const kindsInWords = () =>
  new Intl.ListFormat("en-GB", { type: "disjunction" }).format(info.modalities.map((kind) => KIND_NAMES[kind]));

async function describeModel() {
  const described = await getJson("info");
  const models = (await getJson("v1/models")).data.map((card) => card.id);
  info = described;
  Object.assign(byId("model-name"), { title: models[0], textContent: models[0].split("/").findLast(Boolean) });
  byId("attach").hidden = !info.modalities.length;
  byId("invitation").textContent = info.modalities.length
    ? `Drop, paste or attach ${kindsInWords()}, and ask a question.`
    : "Write a message to begin.";
  showOptions(info, models);
  showMemoryPlan(info);
}

/** After a failure, such as a key not given, the next action tries again. */
function connect() {
  return (connecting ??= describeModel().catch((error) => {
    connecting = null;
    throw error;
  }));
}

async function addFiles(files) {
  await connect();
  const refused = attachments.addFiles(files, info.modalities).map((file) => file.name);
  message.focus();
  if (refused.length) {
    throw new Error(`Not attached: ${refused.join(", ")}. This model takes ${kindsInWords() || "only text"}.`);
  }
}

function recount() {
  showCosts(attachments, chosenOptions(), info.max_model_len);
}

function showSettings(shown) {
  document.body.classList.toggle("showing-settings", shown);
  byId("show-settings").ariaExpanded = String(shown);
}

function setBusy(busy) {
  isBusy = busy;
  if (document.activeElement === byId(busy ? "send" : "stop")) message.focus();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}

async function send() {
  await connect();
  if (isBusy || !(message.value.trim() || attachments.items.length)) return;
  if (!byId("options").checkValidity()) {
    showSettings(true);
    byId("options").reportValidity();
    return;
  }
  const question = { role: "user", text: message.value, items: attachments.takeAll() };
  message.value = "";
  recount();
  setBusy(true);
  let isKept = false;
  try {
    isKept = await chat.ask(question, chosenOptions());
  } finally {
    setBusy(false);
    if (!isKept) giveBack(question);
  }
}

/** Puts a question back in the composer, ahead of whatever was written since. */
function giveBack({ text, items }) {
  message.value = [text, message.value].filter(Boolean).join("\n");
  const all = [...items, ...attachments.takeAll()];
  forgetCosts(all);
  attachments.add(all);
}

byId("composer").onsubmit = reporting((event) => {
  event.preventDefault();
  return send();
});
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") chat.stop();
});
byId("stop").onclick = () => chat.stop();
byId("new-chat").onclick = reporting(() => {
  chat.clear();
  showSettings(false);
  message.focus();
});
byId("show-settings").onclick = () => showSettings(!document.body.classList.contains("showing-settings"));
byId("options").onchange = recount;
byId("options").onsubmit = (event) => event.preventDefault();

setUpTheme();
reporting(connect)();
