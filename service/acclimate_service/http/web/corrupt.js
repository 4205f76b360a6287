// Simulated drift, made in the browser. As in `acclimate replay`, severities are for 256 pixels.

const SIDE = 256;

function addNoise({ data }, severity, seed) {
  const sigma = 255 * [0.08, 0.12, 0.18, 0.26, 0.38][severity - 1];
  // Seeded, so that an image that is sent again is the same image.
  const uniform = () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
  for (let at = 0; at < data.length; at++) {
    if (at % 4 < 3) data[at] += 2 * sigma * (uniform() + uniform() + uniform() - 1.5);
  }
}

/** Three box blurs each way come close to a Gaussian. */
function blur({ data, width, height }, severity) {
  const radius = [1, 2, 4, 6, 8][severity - 1];
  const directions = [[height, 4 * width, width, 4], [width, 4, height, 4 * width]];
  for (const [lines, lineStep, length, step] of [...directions, ...directions, ...directions]) {
    const sums = new Float32Array(length + 1);
    for (let line = 0; line < 3 * lines; line++) {
      const start = Math.floor(line / 3) * lineStep + (line % 3);
      for (let at = 0; at < length; at++) sums[at + 1] = sums[at] + data[start + at * step];
      for (let at = 0; at < length; at++) {
        const low = Math.max(0, at - radius), high = Math.min(length, at + radius + 1);
        data[start + at * step] = (sums[high] - sums[low]) / (high - low);
      }
    }
  }
}

function addHaze({ data }, severity) {
  const kept = [0.5, 0.3, 0.18, 0.1, 0.05][severity - 1];
  for (let at = 0; at < data.length; at++) if (at % 4 < 3) data[at] = 190 + kept * (data[at] - 190);
}

export const CORRUPTIONS = { Noise: addNoise, Blur: blur, Haze: addHaze };

export async function corrupt(file, kind, severity, seed) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, SIDE / Math.min(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.round(side * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const pixels = context.getImageData(0, 0, width, height);
  CORRUPTIONS[kind](pixels, severity, seed);
  context.putImageData(pixels, 0, 0);
  return context.canvas.convertToBlob();
}
