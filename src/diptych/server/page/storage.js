// Keeps the gallery and the form in this browser. Servers under different paths of one site have a store each.

import { showMessage } from "./dom.js";

const VERSION = 1;
const NAME = `diptych:${location.pathname}`;

let database = null;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, VERSION);
    request.onupgradeneeded = () => ["images", "form"].forEach((store) => request.result.createObjectStore(store));
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

// The page works without storage, so a failure is only reported.
async function use(store, mode, act) {
  try {
    const transaction = (await (database ??= open())).transaction(store, mode);
    const request = act(transaction.objectStore(store));
    transaction.commit(); // at once, or a reload could still abort it
    await new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
    return request.result;
  } catch {
    showMessage("This browser's storage is full or turned off. Download the images that you want to keep.", "storage");
    return undefined;
  }
}

export const loadImages = async () => (await use("images", "readonly", (store) => store.getAll())) ?? [];
export const saveImage = (image) => use("images", "readwrite", (store) => store.put(image, image.id));
export const deleteImage = (image) => use("images", "readwrite", (store) => store.delete(image.id));
export const deleteImages = () => use("images", "readwrite", (store) => store.clear());
export const load = (name) => use("form", "readonly", (store) => store.get(name));
export const save = (name, value) => use("form", "readwrite", (store) => store.put(value, name));

// Keys sort by time.
export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 5);
