// Opening the camera and the microphone, and recording from them.

const CONSTRAINTS = { camera: { video: { facingMode: "environment" } }, microphone: { audio: true } };

/** `device` is "camera" or "microphone". A failure says what the user can do about it. */
export async function openDevice(device) {
  if (!isSecureContext) {
    throw new Error(`Browsers offer the ${device} only over HTTPS or on localhost. Open the page that way.`);
  }
  try {
    return await navigator.mediaDevices.getUserMedia(CONSTRAINTS[device]);
  } catch (error) {
    const explanations = {
      NotAllowedError: `Permission to use the ${device} was refused. Allow it in the browser's settings for this site.`,
      NotFoundError: `No ${device} was found. Connect one, or attach a file.`,
      NotReadableError: `The ${device} cannot be started. Close any other program that uses it.`,
    };
    throw new Error(explanations[error.name] ?? `The ${device} cannot be opened: ${error.message}`);
  }
}

export const releaseDevice = (stream) => stream.getTracks().forEach((track) => track.stop());

/** Resolves `started` once something is recorded, and `blob` after `stop`, or once the devices are gone. */
export function record(stream, kind) {
  const recorder = new MediaRecorder(stream);
  const pieces = [];
  recorder.ondataavailable = ({ data }) => pieces.push(data);
  const blob = new Promise((resolve) => {
    // Without the list of codecs, whose comma would end the header of a data URL.
    recorder.onstop = () => resolve(new Blob(pieces, { type: `${kind}/${pieces[0]?.type.split(/[/;]/)[1]}` }));
  });
  const started = new Promise((resolve) => (recorder.onstart = resolve));
  recorder.start();
  return { started, blob, stop: () => recorder.stop() };
}

export function photograph(video) {
  const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
  canvas.getContext("2d").drawImage(video, 0, 0);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}
