// Small helpers for the document. Text from users and models reaches it only as text nodes and attribute values.

export const $ = (id) => document.getElementById(id);
export const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

const urls = new WeakMap();

export function urlOf(blob) {
  if (!urls.has(blob)) urls.set(blob, URL.createObjectURL(blob));
  return urls.get(blob);
}

export function forgetUrl(blob) {
  URL.revokeObjectURL(urls.get(blob));
  urls.delete(blob);
}

// Shows an error at the top of the window. `cause` names what has to change before `clearMessages` removes it.
export function showMessage(text, cause = "request") {
  if ([...$("messages").querySelectorAll("span")].some((shown) => shown.textContent === text)) return;
  const message = copyOf("message");
  message.dataset.cause = cause;
  message.querySelector("span").textContent = text;
  message.querySelector("button").onclick = () => message.remove();
  $("messages").append(message);
}

export function clearMessages(...causes) {
  for (const message of [...$("messages").children]) if (causes.includes(message.dataset.cause)) message.remove();
}
