// Runs what the form asks for, and shows its progress.

import { $ } from "./dom.js";
import { blobOf, dataUrlOf, jpegUrlOf, mebibytes } from "./files.js";
import { withHistory } from "./gallery.js";
import { maskUrl } from "./mask.js";
import { events, server } from "./server.js";
import { newId } from "./storage.js";
import { showPreview, showReasoning, showState, showText } from "./viewer.js";

// Returns the images as data: URLs, with warnings. `rest` is the rest of the request.
// A large photo comes back from an edit as a far larger PNG. If that is too much to send again, it goes as a JPEG.
async function encodeImages(images, rest) {
  const urls = await Promise.all(images.map(({ blob }) => dataUrlOf(blob)));
  const limit = server.model.limits.max_body_bytes;
  const bytes = urls.reduce((sum, url) => sum + url.length, JSON.stringify(rest).length);
  const jpeg = bytes > limit && withHistory(images[0])?.made && (await jpegUrlOf(images[0]));
  if (!jpeg) return { urls, warnings: [] };
  const warning = `The input image was sent as a JPEG, since as a PNG it is over this server's ${mebibytes(limit)}.`;
  return { urls: [jpeg, ...urls.slice(1)], warnings: [warning] };
}

// Returns the fields with which another request skips the AR phase, and goes on from this one's outcome.
function arOutcome(event, fields, mask) {
  const { token_ids_field, text_field } = server.model;
  if (token_ids_field) return { [token_ids_field]: event.token_ids };
  if (!text_field || !event.text) return {};
  const modelChoseSize = !fields.size && !fields.aspect_ratio && !mask;
  return { [text_field]: event.text, ...(modelChoseSize && { size: event.size }) };
}

function imageOf(event, made) {
  const [width, height] = event.size.split("x").map(Number);
  const words = made.values.prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["diptych"];
  const id = newId();
  const name = `${[...words.join("-")].slice(0, 40).join("")}-${event.seed}-${id}.png`;
  return { id, name, blob: blobOf(event.b64_json), width, height, made };
}

// Yields the images one by one. Each is a request of its own, so that it arrives as soon as it is finished. They are
// the images that one request for all would give: they share the first one's AR phase, and their seeds count up.
export async function* generate({ fields: { n = 1, ...fields }, values, inputs, mask, outcome }, signal) {
  let request = { ...fields, embed_record: true };
  showState("Sending…");
  if (mask) Object.assign(request, { mask: await maskUrl(mask, inputs[0]), mask_channel: "luminance" });
  const encoded = await encodeImages(inputs, { ...request, ...outcome });
  if (inputs.length) request.images = encoded.urls;
  for (let number = 0; number < n; number++) {
    const which = n > 1 ? `Image ${number + 1} of ${n}: ` : "";
    let reasoning = "";
    request = { ...request, ...outcome };
    if (mask) request.size = fields.size; // the source decides it otherwise, and may be larger than one can ask for
    showState(`${which}Waiting for the model…`);
    for await (const event of events("v1/images/generations", request, signal)) {
      if (event.type === "ar_delta") {
        const rewrites = server.model.request_fields.includes("rewrite_prompt");
        if (!reasoning) showState(`${which}${rewrites ? "Rewriting the prompt" : "Thinking"}…`);
        showReasoning((reasoning += event.delta), rewrites);
      } else if (event.type === "progress") {
        showState(`${which}Denoising, step ${event.step} of ${event.total}`);
        $("progress").value = (number + event.step / event.total) / n;
      } else if (event.type === "image_generation.partial_image") {
        showPreview(`data:image/png;base64,${event.b64_json}`);
      } else if (event.type === "image_generation.completed") {
        const { settings, text, timings } = event;
        const warnings = [...encoded.warnings, ...event.warnings];
        outcome ??= arOutcome(event, fields, mask);
        request.seed = String(BigInt.asUintN(64, BigInt(event.seed) + 1n));
        const own = { ...values, seed: event.seed, n: "" };
        const made = { values: own, inputs, mask, outcome, settings, warnings, text, seconds: timings.total_seconds };
        yield imageOf(event, { ...made, isRevisedPrompt: event.revised_prompt === text.trim() });
      }
    }
  }
}

// Yields the answer as it grows.
export async function* ask({ prompt, seed, lora, lora_scale }, images, signal) {
  showState("Waiting for the model…");
  const fields = { seed, lora, lora_scale, modalities: ["text"] };
  const { urls, warnings } = await encodeImages(images, { ...fields, prompt });
  const content = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: prompt }];
  const request = { ...fields, messages: [{ role: "user", content }] };
  let text = "";
  for await (const event of events("v1/chat/completions", request, signal)) {
    if (!text) showState("Answering…");
    text += event.choices?.[0]?.delta?.content ?? "";
    warnings.push(...(event.warnings ?? []));
    showText("Answer", text);
    yield { text, warnings, isFinished: false };
  }
  yield { text, warnings, isFinished: true };
}
