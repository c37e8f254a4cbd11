// What this browser keeps of the page for one model, in IndexedDB. A store that fails is said, and the page goes on.
//
// "pages" has one record, in JSON, for each address and model: `{ version, turns, draft, options }`. Where it has the
// `id` of a file, "files" has the content under `[name of the record, id]`, so that typing rewrites no file.

import { say } from "./dom.js";

const VERSION = 1;

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = ({ target }) => reject(target.error);
  });

export class Store {
  #name;
  #snapshot;
  #database = null;
  #tabs = new BroadcastChannel("omnizoo");
  #isWriting = false;
  #isBehind = false;

  /** `snapshot` gives all that is to be kept. An object in it may have a `file`, if it has an `id`. */
  constructor(snapshot) {
    this.#snapshot = snapshot;
    this.#tabs.onmessage = ({ data }) => {
      if (data !== this.#name) return;
      say("unkept", "Another tab has changed the chat that is kept. Reload to see it, or go on here to replace it.");
    };
  }

  /** Resolves to the last snapshot, if there is one. */
  async open(model) {
    this.#name = `${location.pathname} ${model}`;
    try {
      const opening = indexedDB.open("omnizoo", VERSION);
      opening.onupgradeneeded = () => ["pages", "files"].forEach((name) => opening.result.createObjectStore(name));
      const database = await done(opening);
      const reading = database.transaction(["pages", "files"]);
      const [pages, files] = [reading.objectStore("pages"), reading.objectStore("files")];
      const requests = [pages.get(this.#name), files.getAllKeys(this.#ownFiles), files.getAll(this.#ownFiles)];
      const [record, keys, contents] = await Promise.all(requests.map(done));
      const byId = new Map(keys.map(([, id], index) => [id, contents[index]]));
      const kept = JSON.parse(record ?? "null", (_, value) =>
        byId.has(value?.id) ? { ...value, file: byId.get(value.id) } : value,
      );
      if (kept && kept.version !== VERSION) throw new DOMException("", "VersionError");
      this.#database = database;
      return kept;
    } catch (error) {
      this.#tell(error);
      return null;
    }
  }

  /** Changes that come during a write are joined into the next. */
  async save() {
    this.#isBehind = true;
    if (this.#isWriting || !this.#database) return;
    this.#isWriting = true;
    while (this.#isBehind) {
      this.#isBehind = false;
      await this.#write().catch((error) => this.#tell(error));
    }
    this.#isWriting = false;
  }

  get #ownFiles() {
    return IDBKeyRange.bound([this.#name], [this.#name, []]);
  }

  async #write() {
    const wanted = new Map();
    const record = JSON.stringify({ version: VERSION, ...this.#snapshot() }, function (key, value) {
      if (key !== "file") return value;
      wanted.set(this.id, value);
    });
    const writing = this.#database.transaction(["pages", "files"], "readwrite");
    const files = writing.objectStore("files");
    const listing = files.getAllKeys(this.#ownFiles);
    listing.onsuccess = () => {
      for (const key of listing.result) if (!wanted.delete(key[1])) files.delete(key);
      for (const [id, file] of wanted) files.put(file, [this.#name, id]);
    };
    writing.objectStore("pages").put(record, this.#name);
    await done(writing);
    this.#tabs.postMessage(this.#name);
    say("unkept", "");
  }

  #tell(error) {
    const causes = {
      QuotaExceededError:
        "This browser's storage is full, so a reload would lose what is new. Remove a file, or start a new chat.",
      VersionError:
        "This browser keeps a chat of a newer omnizoo. That is left alone, so a reload would lose this one.",
    };
    say(
      "unkept",
      causes[error?.name] ?? "This browser does not let the page keep anything, so a reload would lose the chat.",
    );
  }
}

/** For the key and the theme. Where `area` ("localStorage" or "sessionStorage") is refused, it lasts until a reload. */
export function remembered(area, name) {
  let value = null;
  const attempt = (action) => {
    try {
      action(window[area]);
    } catch {
      // `Store` tells the user.
    }
  };
  attempt((storage) => (value = storage.getItem(name)));
  return {
    get: () => value,
    set(given) {
      value = given;
      attempt((storage) => storage.setItem(name, given));
    },
  };
}
