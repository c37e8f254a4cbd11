// A file as an item of a message: its kind, its preview and its part of a request.

import { element, tokens } from "./dom.js";

// For files to which browsers give no type. The server judges the format from the bytes.
const EXTENSIONS = {
  image: /\.(heic|heif|avif|tiff?)$/i,
  video: /\.(mkv|mov|avi|m4v|mts)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr|caf)$/i,
};

const held = new WeakMap();

export const isPdf = ({ type, name }) => type === "application/pdf" || /\.pdf$/i.test(name);

export const kindOf = (file) =>
  Object.keys(EXTENSIONS).find((kind) => file.type.startsWith(`${kind}/`)) ??
  Object.keys(EXTENSIONS).find((kind) => EXTENSIONS[kind].test(file.name)) ??
  (isPdf(file) ? "image" : undefined);

/** Not `randomUUID`, which a page has only over HTTPS or on localhost. */
export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Plain data, as the store keeps it. Once sent, an item also has the `options` that it went with. */
export const makeItem = (file, useAudio = false) => ({
  id: newId(),
  name: file.name,
  kind: kindOf(file),
  useAudio,
  file,
});

/** What is made of an item once, and never stored. */
function made(item, name, make) {
  if (!held.has(item)) held.set(item, {});
  return (held.get(item)[name] ??= make());
}

const dataUrl = (item) =>
  made(item, "dataUrl", () => {
    const reader = new FileReader();
    reader.readAsDataURL(item.file);
    return new Promise((resolve, reject) => {
      reader.onload = () => resolve(reader.result);
      reader.onerror = () =>
        reject(new Error(`${item.kind} 0 (${item.name}): it can no longer be read. Attach it anew.`));
    });
  });

export const objectUrl = (item) => made(item, "objectUrl", () => URL.createObjectURL(item.file));

export function release(item) {
  URL.revokeObjectURL(held.get(item)?.objectUrl);
  held.delete(item);
}

/** In base64, as requests carry it. */
export const uploadBytes = (file) => Math.ceil(file.size / 3) * 4;

/** `parts` has the options for each kind. With its sound, a video is read as images and audio, and takes theirs. */
export const optionsOf = (item, parts) =>
  item.options ?? (item.useAudio ? { ...parts.image, ...parts.audio } : (parts[item.kind] ?? {}));

export const withContent = async (item) => ({ [`${item.kind}_url`]: { url: await dataUrl(item) } });

/** The body for `question` after `turns`. `sourceOf` gives the keys that stand for an item's content. */
export async function chatRequest(turns, question, { answer, prompt, speech, parts }, sourceOf = withContent) {
  const toPart = async (item) => ({
    ...optionsOf(item, parts),
    ...(item.useAudio && { use_audio: true }),
    type: `${item.kind}_url`,
    filename: item.name,
    ...(await sourceOf(item)),
  });
  const asked = async ({ text, items }) => ({
    role: "user",
    content: items.length
      ? [...(await Promise.all(items.map(toPart))), ...(text ? [{ type: "text", text }] : [])]
      : text,
  });
  const answered = ({ text, thoughts }) => ({
    role: "assistant",
    content: text.trimStart(),
    ...(thoughts && { reasoning: thoughts }),
  });
  const earlier = turns.flatMap((turn) => [asked(turn.question), answered(turn.answer)]);
  return { ...answer, ...prompt, ...speech, messages: await Promise.all([...earlier, asked(question)]) };
}

/** What the server said of an item, as "3 pages · 192 tokens". */
export function costInWords({ kind, cost }) {
  return (kind === "image" && cost.items > 1 ? `${cost.items} pages · ` : "") + tokens(cost.tokens);
}

/** The server reads more formats than a browser shows: `fallback` stands in for those. */
export function preview(item, properties, fallback = "") {
  if (isPdf(item)) return fallback;
  const tag = item.kind === "image" ? "img" : item.kind;
  const node = element(tag, { src: objectUrl(item), preload: "metadata", ...properties });
  node.onerror = () => node.replaceWith(fallback);
  return node;
}
