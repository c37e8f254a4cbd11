// Joins the page's parts, and handles the composer.

import { advisesNewChat, explain } from "./advice.js";
import { getJson } from "./api.js";
import { Attachments } from "./attachments.js";
import { capture } from "./capture.js";
import { Chat, hasBegun } from "./chat.js";
import { offerRemedy, ServerFault, watchServer } from "./connection.js";
import { Costs } from "./costs.js";
import { byId, ignoreSecondClicks, mebibytes, say } from "./dom.js";
import { kindOf, makeItem, optionsOf, release, uploadBytes } from "./media.js";
import { showMemoryPlan } from "./memory.js";
import { chosenOptions, enteredOptions, restoreOptions, showOptions } from "./options.js";
import { Player } from "./player.js";
import { Store } from "./store.js";
import { setUpTheme } from "./theme.js";
import { Transcriber } from "./transcriber.js";
import { showCaption } from "./transcript.js";

const KIND_NAMES = { image: ["images", "PDFs"], video: ["video"], audio: ["audio"] };
const SPOKEN = { modalities: ["text", "audio"], audio: { voice: "default", format: "pcm16" } };
const message = byId("message");
const store = new Store(snapshot);
const player = new Player(showButtons);
const chat = new Chat(player, { change: () => store.save(), retry: reporting(retry), edit: reporting(edit) });
const transcriber = new Transcriber(setBusy);
const attachments = new Attachments({ onFiles: reporting(addFiles), onChange: edited });
const costs = new Costs(nextRequest, showCosts);
let info = null;
let connecting = null;
let isBusy = false;
/** Whether the composer holds a question that came back from this chat, and has not been touched since. */
let isReturned = false;

const allItems = () => [...chat.items, ...attachments.items];
const hasDraft = () => Boolean(message.value.trim() || attachments.items.length);
const requestOptions = () => ({ ...chosenOptions(), speech: info.speaks && byId("speak").checked ? SPOKEN : null });

/** `action` as an event handler whose failure is shown above the composer, and on the file at fault. */
function reporting(action) {
  return async (...given) => {
    say("problem", "");
    try {
      await action(...given);
    } catch (error) {
      if (error instanceof ServerFault) return; // shown for as long as it lasts
      const { item, text } = explain(error.message, allItems());
      const isSent = chat.items.includes(item);
      if (item) item.failure = text;
      say(
        "problem",
        item ? `${text} ${isSent ? "Start a new chat without it." : "Remove it to send the rest."}` : text,
      );
      isReturned &&= !advisesNewChat(text);
      showCosts();
    }
  };
}

const kindsInWords = () =>
  new Intl.ListFormat("en-GB", { type: "disjunction" }).format(info.modalities.flatMap((kind) => KIND_NAMES[kind]));

async function fetchInfo(unasked) {
  const described = await getJson("info", unasked);
  return { ...described, models: (await getJson("v1/models", unasked)).data.map((card) => card.id) };
}

async function describeModel() {
  const described = await fetchInfo();
  const [model] = described.models;
  const kept = await store.open(model);
  info = described;
  Object.assign(byId("model-name"), { title: model, textContent: model.split("/").findLast(Boolean) });
  byId("attach").hidden = !info.modalities.length;
  byId("camera").hidden = !info.modalities.some((kind) => kind === "image" || kind === "video");
  byId("microphone").hidden = !info.modalities.includes("audio");
  byId("speaking").hidden = !info.speaks;
  attachments.offersSound = info.use_audio;
  byId("invitation").textContent = info.modalities.length
    ? `Drop, paste or attach ${kindsInWords()}, and ask a question.`
    : "Write a message to begin.";
  if (!info.chats) showTranscriber();
  showOptions(info, info.models);
  showMemoryPlan(info);
  if (kept) restore(kept);
  if (info.chats) costs.update();
}

function snapshot() {
  const turns = info.chats ? [...chat.turns] : transcriber.turns;
  if (chat.replaced && !hasBegun(turns.at(-1))) turns[turns.length - 1] = chat.replaced;
  const draft = { text: message.value, items: attachments.items };
  return { turns, draft, options: { ...enteredOptions(), speak: byId("speak").checked } };
}

function restore({ turns, draft, options }) {
  restoreOptions(options);
  byId("speak").checked = options.speak;
  giveBack(draft);
  for (const turn of turns) {
    if (!info.chats) transcriber.restore(turn);
    else if (turn.answer.facts || hasBegun(turn)) chat.restore(turn);
    else giveBack(turn.question);
  }
}

/** The server may have come back with another model, or other limits. */
async function resume() {
  if (!info) return reporting(connect)();
  const now = await fetchInfo(true).catch(() => null);
  if (!now) return;
  const essence = ({ memory, ...rest }) => JSON.stringify(rest);
  const text = `The server has restarted with other settings, and runs ${now.models[0]}.`;
  offerRemedy(essence(now) === essence(info) ? null : { text, label: "Reload", action: () => location.reload() });
  say("problem", "");
  chat.redraw();
  if (info.chats) costs.update();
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
  const others = files.filter((file) => !info.modalities.includes(kindOf(file)));
  const large = files.filter((file) => !others.includes(file) && !attach(makeItem(file)));
  const refusal = (refused, cause) =>
    refused.length ? [`Not attached: ${refused.map((file) => file.name).join(", ")}. ${cause}`] : [];
  const refusals = [
    ...refusal(others, `This model takes ${kindsInWords() || "only text"}.`),
    ...refusal(large, tooLarge()),
  ];
  if (refusals.length) throw new Error(refusals.join(" "));
}

const tooLarge = () => `This server takes ${mebibytes((info.max_body_bytes * 3) / 4)} of files in one chat.`;

/** Returns whether there was room. The server's messages tell files apart by name, so no two share one. */
function attach(item) {
  const others = allItems();
  message.focus();
  if ([...others, item].reduce((sum, { file }) => sum + uploadBytes(file), 0) >= info.max_body_bytes) return false;
  for (let number = 2; others.some(({ name }) => name === item.name); number++) {
    item.name = item.file.name.replace(/(\.[^.]*)?$/, `-${number}$1`);
  }
  attachments.add([item]);
  edited();
  return true;
}

async function addCapture(device) {
  chat.stopSpeaking();
  const taken = await capture(device, info);
  if (!taken) return;
  if (!info.chats) return transcribe([taken.file]);
  if (!attach(makeItem(taken.file, taken.useAudio))) throw new Error(`Not attached: ${taken.file.name}. ${tooLarge()}`);
}

function changed() {
  if (!info) return;
  store.save();
  if (info.chats) costs.update();
}

function edited() {
  isReturned = false;
  say("problem", "");
  changed();
}

/** What Send would send now, or with an empty composer, the chat so far. */
function nextRequest() {
  if (!hasDraft() && (isBusy || !chat.turns.length)) return null;
  const question = { text: message.value, items: attachments.items };
  const options = requestOptions();
  return { turns: [...chat.turns], question, options, items: allItems(), contextLength: info.max_model_len };
}

function showCosts() {
  attachments.show();
  for (const item of chat.items) {
    item.sentTokens ??= item.cost?.tokens;
    showCaption(item);
  }
}

function showSettings(shown) {
  document.body.classList.toggle("showing-settings", shown);
  byId("show-settings").ariaExpanded = String(shown);
}

function setBusy(busy) {
  isBusy = busy;
  showButtons();
  changed();
}

/** Speech outlasts its stream: Stop then stands beside Send. */
function showButtons() {
  for (const [id, hidden] of Object.entries({ send: isBusy, stop: !isBusy && !player.isPlaying })) {
    if (hidden && document.activeElement === byId(id)) message.focus();
    byId(id).hidden = hidden;
  }
}

function optionsAreValid() {
  if (byId("options").checkValidity()) return true;
  showSettings(true);
  return byId("options").reportValidity();
}

async function send() {
  await connect();
  if (isBusy || !hasDraft() || !optionsAreValid()) return;
  const options = requestOptions();
  const question = { text: message.value, items: attachments.takeAll() };
  const isCounted = byId("total").ariaBusy === "false";
  for (const item of question.items) {
    const cost = (isCounted && item.cost) || undefined;
    Object.assign(item, {
      options: optionsOf(item, options.parts),
      cost,
      sentTokens: cost?.tokens,
      failure: undefined,
    });
  }
  message.value = "";
  let outcome;
  try {
    outcome = await whileBusy(chat.ask(question, options));
  } finally {
    if (outcome !== "answered" && outcome !== "cleared") {
      isReturned = !hasDraft();
      giveBack(question);
    }
    changed();
  }
}

async function whileBusy(answering) {
  setBusy(true);
  try {
    return await answering;
  } finally {
    isBusy = false;
    showButtons();
  }
}

async function retry() {
  if (isBusy || !optionsAreValid()) return;
  await whileBusy(chat.retry(requestOptions())).finally(changed);
}

function edit() {
  if (isBusy) return;
  giveBack(chat.takeLast().question);
  message.focus();
  edited();
}

/** Puts a question back in the composer, ahead of whatever was written since. */
function giveBack({ text, items }) {
  message.value = [text, message.value].filter(Boolean).join("\n");
  attachments.add([...items, ...attachments.takeAll()]);
}

/** A draft that was never sent stays, as it may be meant for the new chat. */
function newChat() {
  chat.clear();
  transcriber.clear();
  if (isReturned) {
    message.value = "";
    attachments.takeAll().forEach(release);
  }
  showSettings(false);
  message.focus();
  edited();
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
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) stop();
});
byId("stop").onclick = stop;
message.oninput = edited;
byId("speak").onchange = () => {
  if (!byId("speak").checked) chat.stopSpeaking();
  changed();
};
for (const device of ["camera", "microphone"]) byId(device).onclick = reporting(() => addCapture(device));
byId("new-chat").onclick = newChat;
byId("show-settings").onclick = () => showSettings(!document.body.classList.contains("showing-settings"));
byId("options").oninput = () => {
  for (const item of attachments.items) delete item.failure;
  say("problem", "");
  changed();
};
byId("options").onsubmit = (event) => event.preventDefault();
addEventListener("key-given", resume);

setUpTheme();
ignoreSecondClicks();
watchServer(resume);
reporting(connect)();
