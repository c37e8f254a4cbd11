// A file as an item of a message: its kind, its preview and its part of a request.

import { element } from "./dom.js";

// For files to which browsers give no type. The server judges the format from the bytes.
const EXTENSIONS = {
  image: /\.(heic|heif|avif|tiff?|pdf)$/i,
  video: /\.(mkv|mov|avi|m4v|mts)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr|caf)$/i,
};

export const kindOf = (file) =>
  Object.keys(EXTENSIONS).find((kind) => file.type.startsWith(`${kind}/`)) ??
  Object.keys(EXTENSIONS).find((kind) => EXTENSIONS[kind].test(file.name));

export function makeItem(file, useAudio = false) {
  const dataUrl = new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  const previewUrl = URL.createObjectURL(file);
  return { name: file.name, kind: kindOf(file), dataUrl, previewUrl, useAudio, tokens: null };
}

export const release = (item) => URL.revokeObjectURL(item.previewUrl);

/** A chat message. `options` holds, for each kind, the keys that its parts carry. */
export async function toMessage({ role, text, reasoning, items = [] }, options) {
  if (!items.length) return { role, content: text, ...(reasoning && { reasoning }) };
  const parts = items.map(async ({ kind, dataUrl, useAudio }) => ({
    // With its sound, a video is read as images and audio, and takes their options.
    ...(useAudio ? { ...options.image, ...options.audio, use_audio: true } : options[kind]),
    type: `${kind}_url`,
    [`${kind}_url`]: { url: await dataUrl },
  }));
  return { role, content: [...(await Promise.all(parts)), ...(text ? [{ type: "text", text }] : [])] };
}

/** The server reads more formats than a browser shows: `fallback` stands in for those. */
export function preview(item, properties, fallback = "") {
  const tag = item.kind === "image" ? "img" : item.kind;
  const node = element(tag, { src: item.previewUrl, preload: "metadata", ...properties });
  node.onerror = () => node.replaceWith(fallback);
  return node;
}
