// The dialog that takes a photo, a clip or a sound recording. Devices are held only while it is open.

import { openDevice, photograph, record, releaseDevice } from "./devices.js";
import { byId } from "./dom.js";

const NAMES = { image: "photo", video: "clip", audio: "recording" };
const BUTTONS = ["take-photo", "record-clip", "end-recording"];
const BARE_HEADER_BYTES = 256;
const dialog = byId("capture");
const counts = { image: 0, video: 0, audio: 0 };
let isInUse = false;

byId("cancel-capture").onclick = () => dialog.close();

/** Resolves to `{ file, useAudio }`, or to null if the user cancels. `info` tells what the model takes. */
export async function capture(device, info) {
  if (isInUse) return null;
  isInUse = true;
  const take = new Take();
  try {
    return await take.run(device, info);
  } finally {
    take.end();
    isInUse = false;
  }
}

/** Shows only these buttons, and resolves to the one that is pressed. */
function choice(ids) {
  for (const id of BUTTONS) byId(id).hidden = !ids.includes(id);
  byId(ids[0] ?? "cancel-capture").focus();
  return new Promise((resolve) => ids.forEach((id) => (byId(id).onclick = () => resolve(id))));
}

function asFile(blob, kind) {
  if (blob.size < BARE_HEADER_BYTES) throw new Error(`The ${NAMES[kind]} is empty. Record for a little longer.`);
  return new File([blob], `${NAMES[kind]}-${++counts[kind]}.${blob.type.split("/")[1]}`, { type: blob.type });
}

const tell = (text) => (byId("capture-status").textContent = text);

class Take {
  #stream = new MediaStream();
  #isOver = false;
  #clock;

  run(device, info) {
    byId("capture-title").textContent = device === "camera" ? "Camera" : "Microphone";
    byId("viewfinder").hidden = device !== "camera";
    byId("capture-warning").hidden = true;
    dialog.showModal();
    const cancelled = new Promise((resolve) => {
      dialog.onclose = () => dialog.open || resolve(null); // the last take's event may come late
    });
    return Promise.race([cancelled, device === "camera" ? this.#useCamera(info) : this.#useMicrophone()]);
  }

  end() {
    this.#isOver = true;
    clearInterval(this.#clock);
    releaseDevice(this.#stream);
    byId("viewfinder").srcObject = null;
    dialog.close();
  }

  async #open(device) {
    choice([]);
    tell(`Waiting for the ${device}…`);
    const opened = await openDevice(device);
    if (this.#isOver) {
      releaseDevice(opened);
      throw new DOMException("Cancelled while the browser asked for permission.", "AbortError");
    }
    for (const track of opened.getTracks()) this.#stream.addTrack(track);
  }

  async #useMicrophone() {
    await this.#open("microphone");
    return { file: await this.#record("audio") };
  }

  async #useCamera({ modalities, use_audio: hearsVideo }) {
    await this.#open("camera");
    const viewfinder = Object.assign(byId("viewfinder"), { srcObject: this.#stream, muted: true });
    await viewfinder.play();
    tell("");
    const offered = Object.entries({ image: "take-photo", video: "record-clip" });
    const chosen = await choice(offered.filter(([kind]) => modalities.includes(kind)).map(([, id]) => id));
    if (chosen === "take-photo") return { file: asFile(await photograph(viewfinder), "image") };
    if (hearsVideo) await this.#open("microphone").catch((error) => this.#goOnSilently(error));
    const useAudio = this.#stream.getAudioTracks().length > 0;
    return { file: await this.#record("video"), useAudio };
  }

  #goOnSilently(error) {
    if (this.#isOver) throw error;
    Object.assign(byId("capture-warning"), { hidden: false, textContent: `This clip has no sound. ${error.message}` });
  }

  async #record(kind) {
    const recording = record(this.#stream, kind);
    let started = Infinity; // on a busy machine, seconds may pass before the first frame
    recording.started.then(() => (started = performance.now()));
    const showTime = () => {
      const seconds = Math.floor(Math.max(performance.now() - started, 0) / 1000);
      tell(`Recording ${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`);
    };
    showTime();
    this.#clock = setInterval(showTime, 250);
    choice(["end-recording"]).then(recording.stop);
    return asFile(await recording.blob, kind);
  }
}
