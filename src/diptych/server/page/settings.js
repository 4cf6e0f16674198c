// The prompt and the settings in the form, and the request fields that they stand for.

import { $, copyOf } from "./dom.js";

const fields = $("form").elements;
const named = [...fields].filter((field) => field.name);
const list = $("adapters").querySelector("ul");
const rows = new Map(); // each adapter's checkbox and scale
const LABELS = {
  seed: "seed",
  num_inference_steps: "steps",
  guidance_scale: "guidance",
  n: "images",
  rewrite_prompt: "rewriting",
};

let listedFor; // the start time of the server whose adapters the rows show
let adapters = []; // the chosen ones, as pairs of name and scale. Some may be another server's.

export function readValues() {
  return { ...Object.fromEntries(named.map(({ name, value }) => [name, value])), adapters };
}

export function writeValues(values) {
  for (const field of named) field.value = values[field.name] ?? (field.name === "partial_images" ? "3" : "");
  adapters = values.adapters ?? [];
  showAdapters();
}

function showAdapters() {
  const scales = new Map(adapters);
  for (const [name, [box, scale]] of rows) {
    box.checked = scales.has(name);
    Object.assign(scale, { value: scales.get(name) ?? 1, disabled: !box.checked });
  }
}

// A chosen adapter keeps its row if the server loses it, so that a request fails and does not run without it.
function listAdapters(model) {
  const chosen = listedFor === model.created ? [...rows].filter(([, [box]]) => box.checked).map(([name]) => name) : [];
  const names = [...new Set([...model.adapters, ...chosen])];
  listedFor = model.created;
  if (JSON.stringify(names) === JSON.stringify([...rows.keys()])) return;
  rows.clear();
  list.replaceChildren();
  for (const name of names) {
    const row = list.appendChild(copyOf("adapter"));
    row.querySelector("span").textContent = name;
    row.querySelector("[type=number]").ariaLabel = `Scale of ${name}`;
    rows.set(name, [...row.querySelectorAll("input")]);
  }
  $("adapters").hidden = !names.length;
  showAdapters();
}

// Shows only what the model honors. What is not offered is disabled too, and so is neither checked nor sent.
export function offerSettings(model, { inputs, mask }) {
  for (const holder of document.querySelectorAll("[data-field]")) {
    holder.hidden = !model?.outputs.includes("image") || !model.request_fields.includes(holder.dataset.field);
    for (const field of holder.querySelectorAll("[name]")) field.disabled = holder.hidden;
  }
  if (!model) return;
  listAdapters(model);
  fields.n.max = model.limits.max_n;
  fields.num_inference_steps.max = model.limits.max_steps;

  const unguided = 1 - model.guidance_offset;
  const isGuided = fields.guidance_scale.value ? fields.guidance_scale.value > unguided : model.guided_by_default;
  fields.negative_prompt.disabled ||= !isGuided;
  fields.negative_prompt.placeholder = isGuided ? "what to avoid" : `needs guidance above ${unguided}`;

  const strength = fields.strength.value;
  const automatic = mask ? model.default_strength_with_mask : model.default_strength; // null: it starts from noise
  fields.strength.disabled ||= !inputs.length;
  $("amount").textContent = strength || (automatic ? `automatic (${automatic})` : "automatic");
  $("slider").value = strength || (automatic ?? 1);
  $("slider").classList.toggle("automatic", !strength);
  $("automatic").hidden = !strength;

  const { prompt, partial_images, lora = [], lora_scale, ...others } = requestFields();
  const chosen = Object.entries(others).map(([name, value]) => (LABELS[name] ? `${LABELS[name]} ${value}` : value));
  $("chosen").textContent = [...chosen.filter((value) => value !== others.strength), ...lora].join(", ");
}

export function requestFields() {
  const chosen = { prompt: fields.prompt.value };
  for (const { name, type, value, disabled } of named) {
    if (disabled || name === "prompt" || !value.trim()) continue;
    if (name === "rewrite_prompt") chosen[name] = value === "true";
    else if (name !== "shape") chosen[name] = type === "number" || name === "strength" ? Number(value) : value.trim();
    else chosen[value.includes(":") ? "aspect_ratio" : "size"] = value.replace(/\s/g, "").replace(/[X×]/, "x");
  }
  const offered = adapters.filter(([name]) => rows.has(name));
  if (!offered.length) return chosen;
  return { ...chosen, lora: offered.map(([name]) => name), lora_scale: offered.map(([, scale]) => Number(scale)) };
}

list.oninput = () => {
  for (const [box, scale] of rows.values()) scale.disabled = !box.checked;
  adapters = [...rows].filter(([, [box]]) => box.checked).map(([name, [, scale]]) => [name, scale.value]);
};
$("slider").oninput = () => (fields.strength.value = $("slider").value);
$("settings").addEventListener("invalid", () => ($("settings").open = true), true);
