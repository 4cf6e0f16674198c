// Talks to the server: its health, its API key, its model and its streams of events.

import { $, clearMessages } from "./dom.js";
import { mebibytes } from "./files.js";

const HEALTH_TIMEOUT = 5000;
const POLL = { serving: 3000, waiting: 1000 };
const STATUS = {
  ready: "",
  degraded: "",
  loading: "The server is loading the model.",
  "warming up": "The server is warming up.",
  restarting: "The server is restarting the model.",
  draining: "The server is shutting down.",
  silent: "The server is not answering.",
  unreachable: "The server cannot be reached.",
};
// The server's own messages for these are for programmers and operators.
const BUSY = "The server was too busy for this request. Try again in a moment.";
const PLAIN = {
  queue_full: BUSY,
  memory_full: BUSY,
  too_many_uploads: BUSY,
  out_of_memory: "The server ran out of memory. Try a smaller size, or fewer input images.",
  not_finite: "The model's numbers overflowed. Try lower guidance, weaker adapters or another seed.",
  internal_error: "Something went wrong in the server. Its log has the details.",
};

// An error that no longer holds once the server is serving again.
export class ServerGone extends Error {
  constructor() {
    super("The server stopped before it had finished. Try again when it is back.");
  }
}
export class KeyNeeded extends Error {}

export const server = { model: null, serving: false, needsKey: false, onchange() {} };

let announceModel;
export const firstModel = new Promise((resolve) => (announceModel = resolve));

function errorOf(error, status) {
  if (error?.code === "unavailable" || (!error && [502, 503, 504].includes(status))) return new ServerGone();
  return new Error(PLAIN[error?.code] ?? error?.message ?? `The server answered ${status}.`);
}

function gone() {
  throw new ServerGone();
}

async function call(path, options) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(gone);
  if (response.ok) return response;
  if (response.status !== 401) throw errorOf((await response.json().catch(() => null))?.error, response.status);
  sessionStorage.removeItem("key");
  server.needsKey = true;
  $("refused").hidden = !key;
  if (!$("login").open) $("login").showModal();
  server.onchange();
  throw new KeyNeeded();
}

// Seeds stay in their digits, as a number holds only 53 bits.
const exactSeed = (key, value, context) => (key === "seed" ? (context?.source ?? String(value)) : value);

export async function* events(path, request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const limit = server.model.limits.max_body_bytes;
  if (body.length > limit) {
    throw new Error(`The request is over this server's ${mebibytes(limit)}. Use smaller or fewer input images.`);
  }
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(gone);
    if (done) gone();
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data, exactSeed);
      if (event.error) throw errorOf(event.error);
      yield event;
    }
  }
}

async function loadModel() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(HEALTH_TIMEOUT) });
  [server.model] = (await response.json()).data;
  server.needsKey = false;
  $("login").close();
  announceModel();
}

export async function watchHealth() {
  let status;
  try {
    ({ status } = await (await fetch("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT) })).json());
    if (STATUS[status] === "" && !server.needsKey) await loadModel(); // its adapters come and go
  } catch (error) {
    if (!(error instanceof KeyNeeded)) status = error.name === "TimeoutError" ? "silent" : "unreachable";
  }
  server.serving = STATUS[status] === "";
  $("health").textContent = STATUS[status] ?? STATUS.unreachable;
  if (server.serving) clearMessages("server");
  server.onchange();
  setTimeout(watchHealth, server.serving ? POLL.serving : POLL.waiting);
}

$("unlock").onclick = () => $("login").showModal();
$("key").oninput = () => ($("refused").hidden = true);
$("login").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  event.target.reset();
  try {
    await loadModel();
  } catch (error) {
    if (error instanceof KeyNeeded) return;
    server.needsKey = server.serving = false; // the key is tried again when the server is back
    $("login").close();
  }
  server.onchange();
};
