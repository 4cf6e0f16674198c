// The brush. A mask is kept as a PNG that is transparent except where it was painted.

import { $, element, urlOf } from "./dom.js";

const MAX_SIDE = 2048; // of the canvas that is painted on
const MAX_PIXELS = 4096 ** 2; // the largest canvas that phones allow
const PAINT = "#e91ee9";

const canvas = $("easel").querySelector("canvas");
const context = canvas.getContext("2d");
let last = null; // where the stroke has got to

// Opens the dialog for an input image. Resolves to the new mask, or to null if nothing is painted.
export async function paintMask(image, mask) {
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  Object.assign(canvas, { width: Math.round(image.width * scale), height: Math.round(image.height * scale) });
  if (mask) context.drawImage(await createImageBitmap(mask), 0, 0);
  $("easel").style.setProperty("--ratio", image.width / image.height);
  $("easel").querySelector("img").src = urlOf(image.blob);
  $("erase").ariaPressed = "false";
  $("masking").showModal();
  await new Promise((resolve) => ($("masking").onclose = resolve));
  const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
  const isPainted = data.some((value, index) => index % 4 === 3 && value > 127);
  return isPainted ? new Promise((resolve) => canvas.toBlob(resolve)) : null;
}

// Returns a mask as the server takes it: white on black, at the image's size.
export async function maskUrl(mask, image) {
  const bitmap = await createImageBitmap(mask);
  const { width, height } = image.width * image.height <= MAX_PIXELS ? image : bitmap;
  const output = element("canvas", { width, height }).getContext("2d");
  output.drawImage(bitmap, 0, 0, width, height);
  for (const [operation, color] of [["source-in", "white"], ["destination-over", "black"]]) {
    Object.assign(output, { globalCompositeOperation: operation, fillStyle: color }).fillRect(0, 0, width, height);
  }
  return output.canvas.toDataURL();
}

function strokeTo(event) {
  const scale = canvas.width / canvas.clientWidth;
  const point = [event.offsetX * scale, event.offsetY * scale];
  context.globalCompositeOperation = $("erase").ariaPressed === "true" ? "destination-out" : "source-over";
  context.lineWidth = (Math.max(canvas.width, canvas.height) * $("width").value) / 100;
  Object.assign(context, { strokeStyle: PAINT, lineCap: "round" });
  context.beginPath();
  context.moveTo(...(last ?? [point[0] - 0.1, point[1]])); // a line without length is not drawn
  context.lineTo(...point);
  context.stroke();
  last = point;
}

canvas.onpointerdown = (event) => {
  if (!event.isPrimary || event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  strokeTo(event);
};
canvas.onpointermove = (event) => {
  if (last && event.isPrimary) strokeTo(event);
};
canvas.onlostpointercapture = () => (last = null);
$("erase").onclick = () => ($("erase").ariaPressed = String($("erase").ariaPressed !== "true"));
$("wipe").onclick = () => context.clearRect(0, 0, canvas.width, canvas.height);
