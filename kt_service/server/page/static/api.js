// Asks the server. Routes are relative, so that a proxy may put the page under a prefix.

const KEY = "kt-service key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {} // storage may be forbidden; the key then lasts until a reload

export const hasKey = () => key !== "";

export function useKey(text) {
  key = text;
  try {
    sessionStorage.setItem(KEY, key);
  } catch {}
}

export async function request(route, { body, signal } = {}) {
  // Behind a proxy, nothing else may tell the server that this page is its own.
  const headers = { "X-KT-Page": "1" };
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const post = body && { method: "POST", body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  const response = await fetch(route, { headers, signal, cache: "no-store", ...post });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `the server answered ${response.status}`);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.code, event.error.message);
      yield event;
    }
  }
  throw new Error("the connection closed before the reply ended");
}
