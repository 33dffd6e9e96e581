// Talks to the server that sent the page, and asks the user for a key if that wants one.

import { byId } from "./dom.js";

const KEY = "firstword-key";
let asking = null;

export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey(Boolean(key)))) continue;
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  }
}

export async function getJson(path, query = {}, options = {}) {
  return (await request(`${path}?${new URLSearchParams(query)}`, options)).json();
}

export function postJson(path, body, signal) {
  const headers = { "content-type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

// The chunks of a stream of server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let done = false;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if ((done = data === "[DONE]")) break;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  if (!done) throw new Error("The reply was cut short.");
}

// Requests that are refused together share one dialog.
function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-note").textContent = wasWrong
      ? "That key was refused. Try another."
      : "It is kept in this tab only, until you close it.";
    byId("key").value = dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "given";
      if (given) sessionStorage.setItem(KEY, byId("key").value.trim());
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}
