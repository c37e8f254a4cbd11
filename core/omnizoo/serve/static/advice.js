// The server's errors and warnings are written for programs. Here they name files, and advise what the page can do.

const LABEL = /^(?:image|video|audio) \d+ \(/;
const SETTING = /--[a-z]|max_model_len|_kwargs|limit_mm_per_prompt|media_limits|use_audio|\bomnizoo [a-z]/;
const CHEAPER = "make a file cheaper in Settings";

// For the commonest, the whole message. `$1` is what the pattern found.
const REWRITES = [
  [/^The prompt has (\d+) tokens.*max_model_len=(\d+).*/s, (_, count, most) => tooLong(Number(count), Number(most))],
  [
    /^The (first \d+ of \d+ characters already|media) take.*/s,
    "This is far more than the model has room for. Shorten the message, or remove a file.",
  ],
  [
    /^The answer was cut at \d+ tokens, where the context is full.*/s,
    "The chat has filled the model's context. Start a new one to go on.",
  ],
  [
    /^The answer was cut at the default of (\d+) tokens.*/s,
    "The answer was cut at $1 tokens. Raise max_tokens in Settings, and retry.",
  ],
  [
    /^At most (\d+) (\w+)\(s\).*has (\d+).*/s,
    "This server takes $1 $2(s) in a chat, and this one has $3. Remove some, or start a new chat.",
  ],
  [
    /^(The body exceeds|Reading this request takes).*/s,
    "The chat's files are too large for this server. Remove one, or start a new chat.",
  ],
  [/^(The server holds \d+ requests|Other requests hold the memory).*/s, "The server is busy. Try again in a moment."],
  [
    /^it was fitted to max_model_len.*/s,
    "it was thinned out to fit the model's context. A shorter clip keeps more detail.",
  ],
  [
    /^only its first (\d+) s (fit|were taken).*/s,
    "only its first $1 s fit, and the rest is left out. Attach it in parts.",
  ],
  [
    /^(This model reads one page at a time.*? text\.).*/s,
    "$1 Attach a single page in a new chat. For whole documents there is the command omnizoo batch.",
  ],
  [/^(The answer was ended after \d+ tokens, since it was looping).*/s, "$1. The rest may be missing."],
  [/(.* at once, and memory allows \d+\.).*/s, `$1 Remove it, or ${CHEAPER}.`],
];

export const tooLong = (count, most) =>
  `The chat takes ${count.toLocaleString("en")} tokens, and the model has room for ${most.toLocaleString("en")}, ` +
  `its answer included. Shorten the message, remove a file, ${CHEAPER}, or start a new chat.`;

export const advisesNewChat = (text) => text.includes("start a new chat");

/** Gives the `item` that `message` is about, if it is among `items`, and the `text` to show. */
export function explain(message, items = []) {
  const labelled = LABEL.test(message) ? message.replace(LABEL, "") : "";
  const item = items.find(({ name }) => labelled.startsWith(`${name}): `));
  const text = reworded(item ? labelled.slice(`${item.name}): `.length) : message, item);
  return { item, text: item ? `${item.name}: ${text}` : text.replace(/^audio \d+ to \d+, joined/, "The sounds") };
}

function reworded(text, item) {
  const rewrite = REWRITES.find(([pattern]) => pattern.test(text));
  if (rewrite) return text.replace(...rewrite);
  if (!SETTING.test(text)) return text;
  const [cause, ...rest] = text.split(/(?<=\.) /);
  const plain = cause
    .replace(/ \((--[a-z-]+|media_io_kwargs)\)/g, "")
    .replace(/\w+ in media_limits|limit_mm_per_prompt|max_model_len=?|--[a-z-]+/g, "the server's limit ")
    .replace(/limit (?=[ .,])/g, "limit");
  const advice = rest.filter((sentence) => !SETTING.test(sentence) && !/raise (that|the limit|it)/i.test(sentence));
  return [plain, ...advice, item ? "Attach a smaller or shorter file." : "Send less."].join(" ");
}
