// Runs what the form asks for, and shows its progress.

import { $ } from "./dom.js";
import { dataUrlOf } from "./inputs.js";
import { maskUrl } from "./mask.js";
import { events, server } from "./server.js";
import { newId } from "./storage.js";
import { showImage, showPreview, showReasoning, showState, showText, showWarnings } from "./viewer.js";

// Returns the fields with which another request skips the AR phase, and goes on from this one's outcome.
function arOutcome(event, fields) {
  const offered = server.model.request_fields;
  if (offered.includes("prior_token_ids")) return { prior_token_ids: event.token_ids };
  if (!offered.includes("reasoning") || !event.text) return {};
  return { reasoning: event.text, ...(!fields.size && !fields.aspect_ratio && { size: event.size }) };
}

function imageOf(event, made) {
  const bytes = Uint8Array.from(atob(event.b64_json), (character) => character.charCodeAt(0));
  const [width, height] = event.size.split("x").map(Number);
  const words = made.values.prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["diptych"];
  const id = newId();
  const name = `${[...words.join("-")].slice(0, 40).join("")}-${event.seed}-${id}.png`;
  return { id, name, blob: new Blob([bytes], { type: "image/png" }), width, height, made };
}

// Yields the images one by one. Each is a request of its own, so that it arrives as soon as it is finished. They are
// the images that one request for all would give: they share the first one's AR phase, and their seeds count up.
export async function* generate({ fields: { n = 1, ...fields }, values, inputs, mask, outcome }, signal) {
  let request = { ...fields, ...outcome, embed_record: true };
  if (inputs.length) request.images = await Promise.all(inputs.map(({ blob }) => dataUrlOf(blob)));
  if (mask) request.mask = await maskUrl(mask, inputs[0]);
  for (let number = 0; number < n; number++) {
    const which = n > 1 ? `Image ${number + 1} of ${n}: ` : "";
    let reasoning = "";
    showState(`${which}Waiting for the model…`);
    for await (const event of events("v1/images/generations", request, signal)) {
      if (event.type === "ar_delta") {
        if (!reasoning) showState(`${which}Thinking…`);
        showReasoning((reasoning += event.delta));
      } else if (event.type === "progress") {
        showState(`${which}Denoising, step ${event.step} of ${event.total}`);
        $("progress").value = (number + event.step / event.total) / n;
      } else if (event.type === "image_generation.partial_image") {
        showPreview(`data:image/png;base64,${event.b64_json}`);
      } else if (event.type === "image_generation.completed") {
        const { settings, warnings, text, timings } = event;
        outcome ??= arOutcome(event, fields);
        request = { ...request, ...outcome, seed: String(BigInt(event.seed) + 1n) };
        const own = { ...values, seed: event.seed, n: "" };
        const made = { values: own, inputs, mask, outcome, settings, warnings, text, seconds: timings.total_seconds };
        yield imageOf(event, made);
      }
    }
  }
}

export async function ask({ prompt, seed, lora, lora_scale }, images, signal) {
  const urls = await Promise.all(images.map(({ blob }) => dataUrlOf(blob)));
  const content = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: prompt }];
  const request = { seed, lora, lora_scale, modalities: ["text"], messages: [{ role: "user", content }] };
  let answer = "";
  showImage(images[0]);
  showState("Waiting for the model…");
  for await (const event of events("v1/chat/completions", request, signal)) {
    if (!answer) showState("Answering…");
    showText("Answer", (answer += event.choices?.[0]?.delta?.content ?? ""));
    if (event.warnings) showWarnings(event.warnings);
  }
  showState(images.length ? "Answered, about the image on show" : "Answered");
}
