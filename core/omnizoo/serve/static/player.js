// Plays spoken answers: base64 pieces of 16-bit mono samples, one after another without gaps.

const SAMPLE_RATE = 24_000;
const LEAD_SECONDS = 0.05; // a piece scheduled for right now would lose its first samples

export class Player {
  #context;
  #sources = new Set();
  #endsAt = 0;

  /** `onChange` runs whenever `isPlaying` may have changed. */
  constructor(onChange) {
    this.onChange = onChange;
  }

  get isPlaying() {
    return this.#sources.size > 0;
  }

  /** Call it from a click or a key press: browsers let sound start only then. */
  wake() {
    (this.#context ??= new AudioContext({ sampleRate: SAMPLE_RATE })).resume();
  }

  enqueue(piece) {
    const bytes = new DataView(Uint8Array.from(atob(piece), (letter) => letter.charCodeAt(0)).buffer);
    const samples = new Float32Array(bytes.byteLength / 2).map((_, index) => bytes.getInt16(2 * index, true) / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => {
      this.#sources.delete(source);
      this.onChange();
    };
    const now = this.#context.currentTime;
    const startsAt = this.#endsAt > now ? this.#endsAt : now + LEAD_SECONDS;
    source.start(startsAt);
    this.#endsAt = startsAt + buffer.duration;
    this.#sources.add(source);
    this.onChange();
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#endsAt = 0;
    this.onChange();
  }
}
