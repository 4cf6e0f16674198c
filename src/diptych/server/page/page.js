// Text from users and models reaches the document only as text nodes and attribute values.

const $ = (id) => document.getElementById(id);
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const fields = $("form").elements;

const inputs = new Map(); // each input image's thumbnail, and its data: URL
let model = null; // the entry of v1/models
let running = null; // the AbortController of the request under way

// The server

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    sessionStorage.removeItem("key");
    $("login").hidden = false;
    $("key").focus();
    throw new Error(key ? "The server refused that key." : "Enter the API key to begin.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

// Seeds stay in their digits, as a number holds only 53 bits.
const exactSeed = (key, value, context) => (key === "seed" ? (context?.source ?? value) : value);

async function* events(path, request) {
  const body = JSON.stringify({ ...request, stream: true });
  const limit = model.limits.max_body_bytes;
  if (body.length > limit) throw new Error(`The request is over this server's ${(limit / 2 ** 20).toFixed(1)} MiB.`);
  const response = await call(path, { method: "POST", body, signal: running.signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the end.");
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data, exactSeed);
      if (event.error) throw new Error(event.error.message);
      for (const warning of event.warnings ?? []) note("warning", warning);
      yield event;
    }
  }
}

async function loadModel() {
  [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = model.id;
  fields.n.max = model.limits.max_n;
  fields.num_inference_steps.max = model.limits.max_steps;
  refresh();
}

async function watchHealth() {
  const { status } = await fetch("health")
    .then((response) => response.json())
    .catch(() => ({ status: "unreachable" }));
  $("health").textContent = status === "ready" ? "" : `The server is ${status}`;
  const serving = status === "ready" || status === "degraded";
  if (serving && !model && $("login").hidden) await loadModel().catch((error) => note("warning", error.message));
  setTimeout(watchHealth, serving ? 10000 : 1000);
}

// The view

function refresh() {
  const editing = inputs.size > 0;
  $("generate").textContent = editing ? "Edit" : "Generate";
  $("generate").disabled = !model || Boolean(running);
  $("ask").hidden = !model?.outputs.includes("text") || Boolean(running);
  $("cancel").hidden = $("progress").hidden = !running;
  $("choose").hidden = model?.reads_images === false;
  $("prompt").placeholder = editing ? "Say what to change" : "Describe an image";
  $("examples").hidden = model?.id !== "builtin";
  $("example").textContent = editing ? "make the circle green" : "a red circle left of a blue triangle";
  for (const view of document.querySelectorAll(".view")) view.disabled = Boolean(running);
}

function note(kind, text) {
  if ([...$("notes").children].some((shown) => shown.textContent === text)) return;
  $("notes").append(Object.assign(document.createElement("p"), { className: kind, textContent: text }));
  if (kind === "error") $("notes").scrollIntoView({ block: "nearest" });
}

function showState(text) {
  $("state").textContent = text;
}

function showText(heading, text) {
  const box = $("text");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  $("heading").textContent = heading;
  $("text-pane").hidden = !text;
  box.textContent = text;
  if (following) box.scrollTop = box.scrollHeight;
}

function showReasoning(text) {
  showText("Reasoning", text.replace(/\s*(<\/?(think|recaption|answer)>\s*)+/g, "\n\n").trim());
}

function showImage(src, alt) {
  $("viewer").hidden = false;
  Object.assign($("image"), { src, alt, hidden: false });
}

const dataUrl = (event) => `data:image/${event.output_format};base64,${event.b64_json}`;

function addToGallery(event, prompt, reasoning) {
  const bytes = Uint8Array.from(atob(event.b64_json), (character) => character.charCodeAt(0));
  const format = event.output_format;
  const file = new File([bytes], `diptych-${event.seed}.${format}`, { type: `image/${format}` });
  const url = URL.createObjectURL(file);
  const summary = `Seed ${event.seed} · ${event.size} · ${event.timings.total_seconds.toFixed(1)} s`;
  const show = () => {
    showState(summary);
    showReasoning(reasoning);
    showImage(url, prompt);
  };
  const card = copyOf("card");
  const set = (selector, properties) => Object.assign(card.querySelector(selector), properties);
  set("img", { src: url, alt: prompt });
  set(".caption", { textContent: prompt, title: prompt });
  set(".download", { href: url, download: file.name });
  set(".view", { disabled: true }).onclick = () => {
    show();
    $("result").scrollIntoView({ block: "nearest" });
  };
  set(".seed", { textContent: `Seed ${event.seed}` }).onclick = () => {
    $("settings").open = true;
    fields.seed.value = event.seed;
    fields.seed.focus();
  };
  set(".edit", { hidden: !model.reads_images }).onclick = () => {
    for (const item of inputs.keys()) removeInput(item);
    addInputs([file]);
    $("prompt").value = "";
    $("prompt").focus();
  };
  $("gallery").prepend(card);
  $("history").hidden = false;
  show();
}

// Input images

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

async function addInputs(files) {
  $("notes").replaceChildren();
  for (const file of files) {
    try {
      if (model?.reads_images === false) throw new Error("This model does not read images.");
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
      const url = await read(file);
      const limit = model?.limits.max_images ?? Infinity;
      if (inputs.size >= limit) throw new Error(`${file.name} was left out: the limit for images is ${limit}.`);
      const item = copyOf("input");
      Object.assign(item.querySelector("img"), { src: url, alt: file.name });
      item.querySelector("button").ariaLabel = `Remove ${file.name}`;
      item.querySelector("button").onclick = () => removeInput(item);
      inputs.set(item, url);
      $("inputs").append(item);
      refresh();
    } catch (error) {
      note("error", error.message);
    }
  }
}

function removeInput(item) {
  inputs.delete(item);
  item.remove();
  refresh();
}

// Requests

function settings() {
  const chosen = {};
  for (const { name, type, value } of $("settings").querySelectorAll("input")) {
    if (!value.trim()) continue;
    if (name !== "shape") chosen[name] = type === "number" ? Number(value) : value.trim();
    else chosen[value.includes(":") ? "aspect_ratio" : "size"] = value.replace(/\s/g, "").replace(/[X×]/, "x");
  }
  return chosen;
}

async function generate(prompt, images) {
  const request = { prompt, ...settings(), ...(images.length && { images }) };
  let reasoning = "";
  for await (const event of events("v1/images/generations", request)) {
    if (event.type === "ar_delta") {
      if (!reasoning) showState("Thinking…");
      showReasoning((reasoning += event.delta));
    } else if (event.type === "progress") {
      showState(`Denoising, step ${event.step} of ${event.total}`);
      $("progress").value = event.step / event.total;
    } else if (event.type === "image_generation.partial_image") {
      showImage(dataUrl(event), "Preview");
    } else if (event.type === "image_generation.completed") {
      addToGallery(event, prompt, reasoning);
    }
  }
}

async function ask(text, images) {
  const content = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const { seed } = settings();
  const request = { model: model.id, seed, modalities: ["text"], messages: [{ role: "user", content }] };
  let answer = "";
  $("viewer").hidden = true;
  for await (const event of events("v1/chat/completions", request)) {
    if (!answer) showState("Answering…");
    showText("Answer", (answer += event.choices?.[0]?.delta?.content ?? ""));
  }
  showState("Answered");
}

async function run(task) {
  if (running || !model) return;
  const button = document.activeElement.closest("#generate, #ask");
  running = new AbortController();
  $("notes").replaceChildren();
  $("progress").removeAttribute("value");
  $("image").hidden = true;
  $("viewer").hidden = false;
  showText("", "");
  showState("Waiting for the model…");
  refresh();
  if (button) $("cancel").focus();
  $("result").scrollIntoView({ block: "nearest" });
  try {
    await task($("prompt").value, [...inputs.values()]);
  } catch (error) {
    showState(running.signal.aborted ? "Cancelled" : "Failed");
    if (!running.signal.aborted) note("error", error.message);
    running.abort();
  }
  const returnFocus = document.activeElement === $("cancel");
  running = null;
  refresh();
  if (returnFocus) (button ?? $("generate")).focus({ preventScroll: true });
}

// Events

$("form").onsubmit = (event) => {
  event.preventDefault();
  run(event.submitter === $("ask") ? ask : generate);
};
$("settings").addEventListener("invalid", () => ($("settings").open = true), true);
$("cancel").onclick = () => running?.abort();
$("example").onclick = () => {
  $("prompt").value = $("example").textContent;
  $("prompt").focus();
};
$("choose").onclick = () => $("files").click();
$("files").onchange = () => {
  addInputs([...$("files").files]);
  $("files").value = ""; // so that the same file can be chosen again
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("login").reset();
  $("notes").replaceChildren();
  loadModel().then(() => ($("login").hidden = true), (error) => note("error", error.message));
};

document.onkeydown = (event) => {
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
    addInputs(files);
  });
}

refresh();
watchHealth();
