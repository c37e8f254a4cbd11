// Joins the page's parts, and handles the composer.

import { getJson } from "./api.js";
import { Attachments } from "./attachments.js";
import { capture } from "./capture.js";
import { Chat } from "./chat.js";
import { forgetCosts, showCosts } from "./costs.js";
import { byId } from "./dom.js";
import { makeItem } from "./media.js";
import { showMemoryPlan } from "./memory.js";
import { chosenOptions, showOptions } from "./options.js";
import { Player } from "./player.js";
import { setUpTheme } from "./theme.js";
import { Transcriber } from "./transcriber.js";

const KIND_NAMES = { image: "images", video: "video", audio: "audio" };
const SPOKEN = { modalities: ["text", "audio"], audio: { voice: "default", format: "pcm16" } };
const message = byId("message");
const player = new Player(showButtons);
const chat = new Chat(player);
const transcriber = new Transcriber(setBusy);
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
  byId("camera").hidden = !info.modalities.some((kind) => kind === "image" || kind === "video");
  byId("microphone").hidden = !info.modalities.includes("audio");
  byId("speaking").hidden = !info.speaks;
  attachments.offersSound = info.use_audio;
  byId("invitation").textContent = info.modalities.length
    ? `Drop, paste or attach ${kindsInWords()}, and ask a question.`
    : "Write a message to begin.";
  if (!info.chats) showTranscriber();
  showOptions(info, models);
  showMemoryPlan(info);
}

/** There is no message to write: a recording is sent as soon as it is given. */
function showTranscriber() {
  document.body.classList.add("transcribing");
  const words = {
    greeting: "What shall we write down?",
    invitation: "Drop or choose audio or video, or record from the microphone.",
    attach: "Choose files",
    "end-recording": "Finish and transcribe",
    "new-chat": "Clear",
  };
  for (const [id, text] of Object.entries(words)) byId(id).textContent = text;
  byId("attach").focus();
}

function transcribe(files) {
  for (const file of files) transcriber.transcribe(file, chosenOptions().answer, info.max_body_bytes);
}

function stop() {
  chat.stop();
  transcriber.stop();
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
  if (!info.chats) return transcribe(files);
  const refused = attachments.addFiles(files, info.modalities).map((file) => file.name);
  message.focus();
  if (refused.length) {
    throw new Error(`Not attached: ${refused.join(", ")}. This model takes ${kindsInWords() || "only text"}.`);
  }
}

async function addCapture(device) {
  chat.stopSpeaking();
  const taken = await capture(device, info);
  if (!taken) return;
  if (!info.chats) return transcribe([taken.file]);
  attachments.add([makeItem(taken.file, taken.useAudio)]);
  message.focus();
}

function recount() {
  if (info.chats) showCosts(attachments, chosenOptions(), info.max_model_len);
}

function showSettings(shown) {
  document.body.classList.toggle("showing-settings", shown);
  byId("show-settings").ariaExpanded = String(shown);
}

function setBusy(busy) {
  isBusy = busy;
  showButtons();
}

/** Speech outlasts its stream: Stop then stands beside Send. */
function showButtons() {
  for (const [id, hidden] of Object.entries({ send: isBusy, stop: !isBusy && !player.isPlaying })) {
    if (hidden && document.activeElement === byId(id)) message.focus();
    byId(id).hidden = hidden;
  }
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
    const speech = info.speaks && byId("speak").checked ? SPOKEN : null;
    isKept = await chat.ask(question, { ...chosenOptions(), speech });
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
  if (event.key === "Escape" && !byId("capture").open) stop();
});
byId("stop").onclick = stop;
byId("speak").onchange = () => byId("speak").checked || chat.stopSpeaking();
for (const device of ["camera", "microphone"]) byId(device).onclick = reporting(() => addCapture(device));
byId("new-chat").onclick = reporting(() => {
  chat.clear();
  transcriber.clear();
  showSettings(false);
  message.focus();
});
byId("show-settings").onclick = () => showSettings(!document.body.classList.contains("showing-settings"));
byId("options").onchange = recount;
byId("options").onsubmit = (event) => event.preventDefault();

setUpTheme();
reporting(connect)();
