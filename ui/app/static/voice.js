// Records and plays, for voice.py. The banner is shown by the same code that holds the microphone.

import { byId, emit, on, request } from "./connection.js";
import { listen } from "./controls.js";

const SAMPLE_RATE = 24000;
const banner = Object.assign(document.createElement("button"), {
  id: "microphone-on",
  title: "Turn it off",
  textContent: "● Microphone on",
});

/** @type {{context: AudioContext, stream?: MediaStream} | undefined} */
let sound;
/** @type {Set<AudioBufferSourceNode>} */
const playing = new Set();
let playedBy = 0;

async function open() {
  close();
  /** @type {NonNullable<typeof sound>} */
  const opening = { context: new AudioContext({ sampleRate: SAMPLE_RATE }) };
  [sound, playedBy] = [opening, 0];
  document.body.append(banner);
  const { context } = opening;
  try {
    await context.audioWorklet.addModule("/static/recorder.js");
    const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
    if (sound !== opening) return stop(stream); // It was turned off while the browser asked.
    opening.stream = stream;
    for (const track of stream.getTracks()) track.onended = () => wish("finish");
    const options = /** @type {const} */ ({ channelCount: 1, channelCountMode: "explicit" });
    const recorder = new AudioWorkletNode(context, "recorder", { ...options, numberOfOutputs: 0 });
    recorder.port.onmessage = async ({ data }) => {
      const samples = btoa(String.fromCharCode(...new Uint8Array(data)));
      if (sound === opening && !(await request("audio", { samples })).value && sound === opening)
        close();
    };
    context.createMediaStreamSource(stream).connect(recorder);
  } catch (error) {
    if (sound !== opening) return;
    emit("toast", { text: `The microphone cannot be opened. ${error}` });
    close();
    wish("cancel");
  }
}

/** @param {MediaStream} [stream] */
function stop(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}

function close() {
  stop(sound?.stream);
  sound?.context.close();
  sound = undefined;
  playing.clear();
  banner.remove();
}

/** @param {string} wish */
const wish = (wish) => request("voice", { wish });

on("microphone", ({ isOn }) => (isOn ? open() : close()));

on("play", ({ samples }) => {
  if (!sound || !samples) return;
  const { context } = sound;
  const numbers = new Int16Array(Uint8Array.from(atob(samples), (c) => c.charCodeAt(0)).buffer);
  const buffer = context.createBuffer(1, numbers.length, SAMPLE_RATE);
  buffer.getChannelData(0).set(Float32Array.from(numbers, (number) => number / 2 ** 15));
  const source = new AudioBufferSourceNode(context, { buffer });
  source.connect(context.destination);
  source.onended = () => playing.delete(source);
  playing.add(source);
  playedBy = Math.max(playedBy, context.currentTime);
  source.start(playedBy);
  playedBy += buffer.duration;
});

on("hush", () => {
  for (const source of playing) source.stop();
  playedBy = 0;
});

on("dictated", ({ text }) => {
  const field = /** @type {HTMLTextAreaElement | null} */ (byId("draft"));
  const follows = /\S/.test(field?.value[field.selectionStart - 1] ?? "");
  emit("insert", { text: follows ? ` ${text}` : text });
});

// `/voice` reaches every tab that shows the thread.
on("toggle-conversation", () => document.hasFocus() && wish("talk"));

listen("click", "[data-voice]", (button) => wish(button.dataset.voice));
banner.onclick = () => {
  close();
  wish("finish");
};

// This comes before all other handlers, so that Enter neither sends nor answers a question.
addEventListener(
  "keydown",
  (event) => {
    const mode = byId("voice")?.dataset.mode;
    const withAlt = event.altKey && !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (event.isComposing) return;
    if (withAlt && event.code === "KeyS") event.repeat || wish("dictate");
    else if (event.key === "Enter" && mode === "dictation") wish("finish");
    else if (event.key === "Escape" && (mode === "dictation" || playing.size)) wish("escape");
    else return;
    event.preventDefault();
    event.stopPropagation();
  },
  true,
);
