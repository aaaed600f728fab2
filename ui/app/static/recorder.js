// An audio worklet that posts 16-bit samples, a tenth of a second at a time. See voice.js.

/** @type {any} */
const worklet = globalThis;

// The page loads every script, and this one has nothing to do there.
worklet.registerProcessor?.(
  "recorder",
  class extends worklet.AudioWorkletProcessor {
    samples = new Int16Array(worklet.sampleRate / 10);
    count = 0;

    /** @param {Float32Array[][]} inputs */
    process(inputs) {
      for (const sample of inputs[0]?.[0] ?? []) {
        this.samples[this.count++] = Math.max(-1, Math.min(1, sample)) * (2 ** 15 - 1);
        if (this.count < this.samples.length) continue;
        this.port.postMessage(this.samples.buffer);
        this.count = 0;
      }
      return true;
    }
  },
);
