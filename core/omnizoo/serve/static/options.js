// Controls made from the options that the family declares. A control left alone sends nothing.

import { byId, element } from "./dom.js";

const readers = {};
const inputs = new Map();

export function showOptions(info, models) {
  const answer = {
    ...(models.length > 1 && { model: { type: "choice", choices: models, value: models[0] } }),
    ...(info.chats ? chatOptions(info) : transcriptionOptions(info)),
  };
  const groups = Object.entries({ answer, ...(info.chats && info.options) });
  const filled = groups.filter(([, options]) => Object.keys(options).length);
  byId("options").replaceChildren(...filled.map(([owner, options]) => section(owner, options)));
}

function chatOptions(info) {
  return {
    temperature: { type: "number", value: info.sampling.temperature, minimum: 0, maximum: 2 },
    max_tokens: { type: "integer", value: null, minimum: 1 },
    ...(info.thinks && {
      enable_thinking: { type: "boolean", value: null },
      thinking_token_budget: { type: "integer", value: null, minimum: 0 },
    }),
  };
}

function transcriptionOptions({ languages, translates, timestamps }) {
  const choice = (value, choices, help) => ({ type: "choice", value, choices, help });
  return {
    language: choice(null, Object.values(languages).sort(), "The one that is spoken."),
    ...(translates && { task: choice("transcribe", ["translate"], "A translation is into English.") }),
    ...(timestamps && { response_format: choice("text", ["srt", "vtt"], "Text, or subtitles.") }),
    prompt: { type: "string", value: "", help: "Names and rare words, as they should be spelt." },
    temperature: { type: "number", value: null, minimum: 0, maximum: 1 },
  };
}

/** What stands in the controls that were changed, as the store keeps it. */
export function enteredOptions() {
  const changed = [...inputs].filter(([, { read }]) => read() !== undefined);
  return Object.fromEntries(changed.map(([key, { input }]) => [key, input[propertyOf(input)]]));
}

export function restoreOptions(entered) {
  for (const [key, { input }] of inputs) {
    if (key in entered) input[propertyOf(input)] = entered[key];
    if (input.selectedIndex < 0) input.selectedIndex = 0; // an adapter that is no longer served
  }
}

const propertyOf = (input) => (input.type === "checkbox" ? "checked" : "value");

/** `prompt` and `answer` are fields of a request; `parts` has, for each kind of media, the keys of its parts. */
export function chosenOptions() {
  const changed = (reads) =>
    Object.fromEntries(reads.map(([name, read]) => [name, read()]).filter(([, value]) => value !== undefined));
  const chosen = Object.fromEntries(Object.entries(readers).map(([owner, reads]) => [owner, changed(reads)]));
  const { answer, prompt, ...parts } = chosen;
  return { answer, prompt: { mm_processor_kwargs: prompt }, parts };
}

function section(owner, options) {
  readers[owner] = [];
  const rows = Object.entries(options).flatMap(([name, option]) => {
    const [input, read] = control(option);
    const help = element("p", { className: "quiet", id: `help-${owner}-${name}` }, option.help ?? "");
    input.setAttribute("aria-describedby", help.id);
    readers[owner].push([name, read]);
    inputs.set(`${owner}.${name}`, { input, read });
    return [element("label", { className: "control" }, name, input), help];
  });
  const heading = [element("h2", {}, owner)];
  if (owner !== "answer" && owner !== "prompt")
    heading.push(element("p", { className: "quiet" }, "For files not yet sent."));
  return element("section", { ariaLabel: `${owner} options` }, ...heading, ...rows);
}

/** The input, and a function that gives its value if that was changed. The server has the last word on values. */
function control({ type, value, choices, minimum, above, maximum }) {
  const ifChanged = (chosen) => (chosen === value ? undefined : chosen);
  if (type === "boolean" && value !== null) {
    const box = element("input", { type: "checkbox", checked: value });
    return [box, () => ifChanged(box.checked)];
  }
  if (type === "choice" || type === "boolean") {
    const values = [...new Set([value, ...(choices ?? [true, false])])];
    const select = element("select", {}, ...values.map((choice) => element("option", {}, String(choice ?? "auto"))));
    return [select, () => ifChanged(values[select.selectedIndex])];
  }
  const shown = type === "json" ? JSON.stringify(value) : String(value);
  const input = element("input", { placeholder: value === null ? "auto" : shown });
  if (type === "integer" || type === "number") {
    const step = type === "integer" ? 1 : "any";
    Object.assign(input, { type: "number", step, min: minimum ?? above ?? "", max: maximum ?? "" });
    // The arrows would step from an empty field to its minimum, so the field holds its value, or has no arrows.
    input.value = value ?? "";
    input.onblur = () => input.validity.badInput || (input.value ||= value ?? "");
    input.onkeydown = (event) => {
      if (input.value || !["ArrowUp", "ArrowDown"].includes(event.key)) return;
      if (value === null) event.preventDefault();
      else input.value = value;
    };
  }
  const parse = { integer: Number, number: Number, string: String, json: jsonOrText }[type];
  return [input, () => (input.value === "" ? undefined : ifChanged(parse(input.value)))];
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
