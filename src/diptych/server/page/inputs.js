// Checks the files that a user gives, so that one which the server would refuse is refused at once.

import { newId } from "./storage.js";

const MAX_ASPECT = 64;
const UNREADABLE_TYPES = /svg|icon/; // browsers open these, and the server does not
const mebibytes = (bytes) => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

export const maxInputs = (model) => Math.min(model.limits.max_images, model.max_images ?? Infinity);

// Returns a file as an input image, or throws an error that names it. `others` are the request's other images.
export async function readInput(file, others, model) {
  const refusal = (reason) => new Error(`${file.name} cannot be used: ${reason}.`);
  if (!model) throw refusal("the server is not ready");
  const { max_body_bytes: maxBytes, max_image_pixels: maxPixels } = model.limits;
  if (others.length >= maxInputs(model)) throw refusal(`the limit on input images is ${maxInputs(model)}`);
  const room = (maxBytes * 3) / 4 - others.reduce((sum, { blob }) => sum + blob.size, 0); // they are sent as base64
  if (file.size > room) throw refusal(`it has ${mebibytes(file.size)}, and there is room for ${mebibytes(room)}`);
  let blob, bitmap;
  try {
    blob = new Blob([await file.arrayBuffer()], { type: file.type }); // a copy, since the file may change on disk
    bitmap = await createImageBitmap(blob);
  } catch {
    bitmap = null;
  }
  if (!bitmap && /hei[cf]$/i.test(file.type || file.name)) throw refusal("this browser cannot open HEIC; export a JPEG");
  if (!bitmap || UNREADABLE_TYPES.test(file.type)) throw refusal("it is damaged, or not a PNG, JPEG or WebP image");
  const { width, height } = bitmap;
  bitmap.close();
  if (width * height > maxPixels) {
    throw refusal(`it is ${width} × ${height}, and the limit is ${maxPixels.toLocaleString("en")} pixels`);
  }
  if (Math.max(width / height, height / width) > MAX_ASPECT) throw refusal(`it is ${width} × ${height}, too narrow`);
  return { id: newId(), name: file.name, blob, width, height };
}

export function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("An input image can no longer be read. Add it again."));
    reader.readAsDataURL(blob);
  });
}
