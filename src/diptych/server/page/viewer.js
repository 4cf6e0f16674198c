// The panel with the image on show, its reasoning or an answer, and its settings.

import { $, element, urlOf } from "./dom.js";

const LABELS = {
  seed: "Seed",
  num_inference_steps: "Steps",
  guidance_scale: "Guidance",
  sampler: "Sampler",
  scheduler: "Schedule",
  flow_shift: "Shift",
  strength: "Strength",
  negative_prompt: "Negative prompt",
  model: "Model",
};

// Scrolls as little as it can. If the panel is taller than the window, its top is what comes into view.
export function scrollToResult() {
  for (const id of ["result", "state"]) $(id).scrollIntoView({ block: "nearest" });
}

export function showState(text) {
  $("state").textContent = text;
}

export function showText(heading, text) {
  const box = $("text");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  $("heading").textContent = heading;
  $("text-pane").hidden = !text;
  box.textContent = text;
  if (following) box.scrollTop = box.scrollHeight;
}

// A reasoning may consist of parts, each between a pair of tags. They become paragraphs. A tag within one is text.
const PART = /\s*<(\w+)>\s*([^]*?)\s*(?:<\/\1>\s*|$)/gy;

// A model that only rewrites the prompt writes nothing but the new one.
export function showReasoning(text, isRevisedPrompt) {
  if (isRevisedPrompt) showText("Revised prompt", text);
  else showText("Reasoning", text.replace(PART, "$2\n\n").trim());
}

export function showAnswer({ text, warnings, isFinished, about }) {
  showText("Answer", text);
  showWarnings(warnings);
  showState(`${isFinished ? "Answered" : "Partly answered"}${about ? ", about the image on show" : ""}`);
}

function showWarnings(warnings) {
  $("warnings").replaceChildren(...warnings.map((text) => element("p", { className: "warning", textContent: text })));
}

export function showPreview(src) {
  showImage(null);
  Object.assign($("image"), { src, alt: "Preview", hidden: false });
  $("viewer").classList.add("preview");
}

// Shows a generated image, an uploaded one, or with null none.
export function showImage(image) {
  const made = image?.made;
  $("viewer").classList.remove("preview");
  $("image").hidden = !image;
  $("image").alt = made?.values.prompt ?? image?.name ?? "";
  if (image) $("image").src = urlOf(image.blob);
  $("facts").hidden = $("actions").hidden = !made;
  showWarnings(made?.warnings ?? []);
  if (!made) return;
  Object.assign($("download"), { href: urlOf(image.blob), download: image.name });
  $("said").textContent = made.values.prompt;
  const rows = factsOf(image).filter(([, value]) => value !== undefined && value !== "");
  const cells = ([label, value]) => [element("dt", { textContent: label }), element("dd", { textContent: value })];
  $("used").replaceChildren(...rows.flatMap(cells));
}

function factsOf({ made, width, height }) {
  const scales = [made.settings.lora_scale].flat();
  const adapters = [made.settings.lora ?? []].flat().map((name, index) => `${name} × ${scales[index]}`);
  const round = (value) => (typeof value === "number" ? Number(value.toFixed(3)) : value);
  const inputs = made.inputs.length && `${made.inputs.length}${made.mask ? ", with a mask" : ""}`;
  return [
    ["Size", `${width} × ${height}`],
    ...Object.entries(LABELS).map(([name, label]) => [label, round(made.settings[name])]),
    ["Adapters", adapters.join(", ")],
    ["Input images", inputs || ""],
  ];
}

export function describe(image) {
  if (!image) return "No image is on show";
  return image.made ? `Seed ${image.made.settings.seed} · ${image.made.seconds.toFixed(1)} s` : image.name;
}

// The element takes the image's shape, so that its checkerboard shows only through transparent parts.
$("image").onload = ({ target }) => target.style.setProperty("--ratio", target.naturalWidth / target.naturalHeight);
