// Requests to the server. Paths are relative, so that the page works behind a proxy's prefix too.

import { askForKey, authorization } from "./key.js";

function lost(error) {
  throw error.name === "AbortError" ? error : new Error("The server does not answer. Is whelp serve still running?");
}

async function send(path, body, signal) {
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const headers = { ...authorization(), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(path, { ...post, headers, signal, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  if (response.status === 401) return askForKey().then(() => send(path, body, signal));
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** A GET, or with a body a POST. */
export const request = async (path, body, signal) => (await send(path, body, signal)).json();

/** The objects of a stream of server-sent events. */
export async function* events(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new Error("The server broke off its answer.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/**
 * A function that posts a body and shows the reply, while `section` is marked as busy. A new body cancels the one
 * before it, and the same body is not sent twice.
 */
export function latestOnly(path, section, show) {
  let sent = null;
  let controller = null;
  return async (body) => {
    if (sent === JSON.stringify(body)) return;
    sent = JSON.stringify(body);
    controller?.abort();
    const { signal } = (controller = new AbortController());
    section.ariaBusy = "true";
    try {
      show(await request(path, body, signal));
    } catch (error) {
      if (!signal.aborted) sent = null;
      throw error;
    } finally {
      if (!signal.aborted) section.ariaBusy = "false";
    }
  };
}
