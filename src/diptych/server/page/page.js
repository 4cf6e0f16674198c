// The page's state, and what each control does to it.
//
// An image is {id, name, blob, width, height}. A generated one also has `made`: all that is needed to make it again.

import { $, clearMessages, copyOf, forgetUrl, showMessage, urlOf } from "./dom.js";
import { maxInputs, readInput } from "./inputs.js";
import { paintMask } from "./mask.js";
import { ask, generate } from "./requests.js";
import { KeyNeeded, ServerGone, server, watchHealth } from "./server.js";
import { offerSettings, readValues, requestFields, writeValues } from "./settings.js";
import * as storage from "./storage.js";
import { describe, showImage, showReasoning, showState } from "./viewer.js";

const gallery = new Map(); // each generated image and its card, by id
let inputs = []; // the first is the one that is edited
let mask = null; // of that one
let reused = null; // the `identity` of the image whose settings are in the form, and the outcome of its AR phase
let shown = null;
let running = null; // the AbortController of the request under way

const withoutHistory = ({ made, ...image }) => image;
const withHistory = (image) => gallery.get(image?.id)?.image ?? image;
const saveValues = () => storage.save("values", { values: readValues(), reused, shown: shown?.id });

// An image's AR phase is reused for as long as the form agrees with it in these.
function identity({ prompt, seed, shape }) {
  return JSON.stringify([server.model?.id, prompt, seed, shape, inputs.map(({ id }) => id)]);
}

const repeatsAnImage = () => reused?.identity === identity(readValues());

// The view

function refresh() {
  const { model } = server;
  const isEditing = inputs.length > 0;
  const isOnShow = isEditing && inputs[0].id === shown?.id;
  const canSend = Boolean(model) && server.serving && !server.needsKey && !running;
  offerSettings(model, isEditing);
  $("model").textContent = model?.id ?? "";
  $("unlock").hidden = !server.needsKey;
  $("generate").textContent = isEditing ? "Edit" : "Generate";
  $("generate").disabled = !canSend || !model.outputs.includes("image");
  $("ask").hidden = !model?.outputs.includes("text");
  $("ask").disabled = !canSend;
  $("cancel").disabled = $("progress").hidden = !running;
  $("choose").hidden = $("edit").hidden = !model?.reads_images || !maxInputs(model);
  $("editing").hidden = !isEditing;
  $("source").textContent = isOnShow ? "Editing the image on show" : "Editing this image";
  $("badge").textContent = isOnShow && !running ? "Being edited" : "";
  $("brush").textContent = mask ? "Change the mask" : "Paint a mask";
  $("unmask").hidden = !mask;
  $("repeats").hidden = !repeatsAnImage();
  $("prompt").placeholder = isEditing ? "Describe the result, or say what to change" : "Describe an image";
  $("examples").hidden = model?.id !== "builtin";
  $("example").textContent = isEditing ? "make the circle green" : "a red circle left of a blue triangle";
  $("history").hidden = !gallery.size;
  for (const [id, { card }] of gallery) card.ariaCurrent = String(id === shown?.id);
  for (const button of document.querySelectorAll("#history button, #actions button")) button.disabled = Boolean(running);
}

function changed() {
  refresh();
  saveValues();
}

function show(image) {
  shown = withHistory(image);
  showImage(shown);
  showReasoning(shown?.made?.text ?? "");
  showState(describe(shown));
  changed();
}

// Input images

function setInputs(images, newMask = images[0]?.id === inputs[0]?.id ? mask : null) {
  [inputs, mask] = [images.map(withoutHistory), newMask];
  $("inputs").replaceChildren(...inputs.map(thumbnail));
  storage.save("inputs", { inputs, mask });
  refresh();
}

function thumbnail(image, index) {
  const item = copyOf("input");
  const [picture, overlay, remove] = item.children;
  Object.assign(picture, { src: urlOf(image.blob), alt: image.name, title: image.name });
  if (mask && index === 0) Object.assign(overlay, { src: urlOf(mask), hidden: false });
  remove.ariaLabel = `Remove ${image.name}`;
  remove.onclick = () => {
    setInputs(inputs.filter((other) => other !== image));
    if (index === 0 && !running && (inputs.length || !shown?.made)) show(inputs[0]);
  };
  return item;
}

async function addFiles(files) {
  clearMessages("request");
  for (const [index, file] of files.entries()) {
    const replaces = index === 0 && server.model && maxInputs(server.model) === 1;
    try {
      const image = await readInput(file, replaces ? [] : inputs, server.model);
      setInputs(replaces ? [image] : [...inputs, image]);
      if (inputs.length === 1 && !running) show(image);
    } catch (error) {
      showMessage(error.message);
    }
  }
}

const continueFrom = (image) => setInputs([image, ...inputs.slice(1)]);

// The gallery

function addCard(image) {
  const card = copyOf("card");
  const set = (selector, properties) => Object.assign(card.querySelector(selector), properties);
  const { prompt, seed } = image.made.values;
  set("img", { src: urlOf(image.blob), alt: prompt });
  set(".caption", { textContent: prompt, title: prompt });
  set(".seed", { textContent: `Seed ${seed}` });
  set(".reuse", { onclick: () => reuse(image) });
  set(".view", {}).onclick = () => {
    if (inputs.length && inputs[0].id === shown?.id) continueFrom(image);
    show(image);
    $("result").scrollIntoView({ block: "nearest" });
  };
  gallery.set(image.id, { image, card });
  $("gallery").prepend(card);
}

function reuse(image) {
  const { values, outcome } = image.made;
  writeValues(values);
  setInputs(image.made.inputs, image.made.mask);
  reused = { identity: identity(values), outcome };
  show(image);
  $("settings").open = true;
  $("form").scrollIntoView({ block: "nearest" });
}

function removeFromGallery(images) {
  for (const image of images) {
    gallery.get(image.id).card.remove();
    gallery.delete(image.id);
    forgetUrl(image.blob);
  }
  clearMessages("storage");
  setInputs(inputs.filter((input) => !images.some(({ id }) => id === input.id)));
  show(inputs[0] ?? [...gallery.values()].at(-1)?.image);
}

// Requests

async function makeImages(signal) {
  const job = { fields: requestFields(), values: readValues(), inputs, mask };
  if (repeatsAnImage()) job.outcome = reused.outcome;
  let source = inputs[0];
  showImage(null);
  for await (const image of generate(job, signal)) {
    addCard(image);
    storage.saveImage(image);
    if (source && source.id === inputs[0]?.id) continueFrom((source = image));
    show(image);
  }
}

function answer(signal) {
  const images = inputs.length ? inputs.map(withHistory) : [shown].filter(Boolean);
  [shown] = images;
  return ask(requestFields(), images, signal);
}

async function run(task) {
  const button = document.activeElement.closest("#generate, #ask");
  running = new AbortController();
  clearMessages("request", "server");
  $("progress").removeAttribute("value");
  $("result").classList.add("used");
  showReasoning("");
  refresh();
  if (button) $("cancel").focus({ preventScroll: true });
  $("result").scrollIntoView({ block: "nearest" });
  try {
    await task(running.signal);
  } catch (error) {
    const isCancelled = running.signal.aborted;
    running.abort();
    if (task === makeImages) show(shown); // in place of a preview
    showState(`${isCancelled ? "Cancelled" : "Not finished"}.${shown ? ` On show: ${describe(shown)}` : ""}`);
    if (!isCancelled && !(error instanceof KeyNeeded)) {
      showMessage(error.message, error instanceof ServerGone ? "server" : "request");
    }
  }
  const returnFocus = document.activeElement === $("cancel");
  running = null;
  changed();
  if (returnFocus) (button ?? $("generate")).focus({ preventScroll: true });
}

// Events

function setField(name, value) {
  $("form").elements[name].value = value;
  changed();
}

$("form").oninput = (event) => {
  if (event.target === $("files")) return;
  clearMessages("request");
  changed();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  const button = event.submitter ?? $("generate");
  if (!button.disabled) run(button === $("ask") ? answer : makeImages);
};
$("cancel").onclick = () => running?.abort();
$("vary").onclick = () => setField("seed", "");
$("automatic").onclick = () => setField("strength", "");
$("example").onclick = () => {
  setField("prompt", $("example").textContent);
  $("prompt").focus();
};
$("choose").onclick = () => $("files").click();
$("files").onchange = () => {
  addFiles([...$("files").files]);
  $("files").value = ""; // so that the same file can be chosen again
};
$("brush").onclick = async () => {
  const [image] = inputs;
  const painted = await paintMask(image, mask);
  if (inputs[0]?.id === image.id) setInputs(inputs, painted);
};
$("unmask").onclick = () => setInputs(inputs, null);
$("edit").onclick = () => {
  setInputs([shown]);
  $("prompt").focus();
  // The image's own prompt is selected, so that typing replaces it. One that the user has typed since is left alone.
  if ($("prompt").value === shown.made.values.prompt) $("prompt").select();
};
$("reuse").onclick = () => reuse(shown);
$("delete").onclick = () => {
  if (!confirm("Delete this image from this browser?")) return;
  storage.deleteImage(shown);
  removeFromGallery([shown]);
};
$("clear").onclick = () => {
  if (!confirm("Delete all images from this browser, and clear the form?")) return;
  storage.deleteImages();
  reused = null;
  writeValues({});
  setInputs([]);
  removeFromGallery([...gallery.values()].map(({ image }) => image));
};

document.onkeydown = (event) => {
  if (document.querySelector("dialog[open]")) return;
  if (event.key === "Escape" && !event.isComposing) running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $("form").requestSubmit();
  }
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
for (const type of ["drop", "paste"]) {
  document.addEventListener(type, (event) => {
    const files = [...(event.dataTransfer ?? event.clipboardData).files];
    document.body.classList.remove("dragging");
    if (!files.length) return;
    event.preventDefault();
    addFiles(files);
  });
}

// The start

refresh();
const [form, edited, images] = await Promise.all([storage.load("values"), storage.load("inputs"), storage.loadImages()]);
images.forEach(addCard);
if (form) writeValues(form.values);
if (edited) setInputs(edited.inputs, edited.mask);
reused = form?.reused;
const lastShown = [...inputs, ...images].find(({ id }) => id === form?.shown);
if (lastShown) show(lastShown);
server.onchange = refresh;
refresh();
watchHealth();
