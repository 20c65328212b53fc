// The chat box. It is a client of the OpenAI routes like any other.

import { events, request } from "./api.js";
import { byId, counted, duration, element, rounded, write } from "./show.js";

const HINTS = {
  messages: "Send a message. Shift+Enter starts a new line.",
  text: "This model has no chat template, so it continues your text.",
  "token ids": "This model has no tokenizer, so it takes only token ids.",
};
const SHORTEST_TIMING_SECONDS = 0.25; // in less, the rate would be that of the network's bursts
const NEAR_THE_END = 40; // pixels; a reader who has scrolled further up is left there

const log = byId("messages");
const picker = byId("adapter");
let takes = null;
let offered = "";
let history = [];
let underWay = null; // aborts the reply

export function offerChat(status) {
  takes = status.takes;
  byId("prompt").placeholder = HINTS[takes];
  byId("prompt").disabled = byId("send").disabled = takes === "token ids";

  // A chosen adapter stays chosen when it is unloaded: the base model must not answer in its name.
  const chosen = offered ? picker.value : (status.default_adapter ?? "");
  const options = [["None", ""], ...status.adapters.map((name) => [name, name])];
  if (chosen && !status.adapters.includes(chosen)) options.push([`${chosen} (unloaded)`, chosen]);
  if (offered === JSON.stringify(options)) return;
  offered = JSON.stringify(options);
  picker.replaceChildren(...options.map(([text, value]) => new Option(text, value, false, value === chosen)));
  picker.disabled = options.length === 1;
}

class Bubble {
  constructor(role, text = "") {
    this.thought = element("p");
    this.reasoning = Object.assign(element("details"), { hidden: true, open: true });
    this.reasoning.append(element("summary", "", "Reasoning"), this.thought);
    this.content = element("p", "content", text);
    this.box = element("div", `message ${role}`);
    this.box.append(this.reasoning, this.content);
    log.append(this.box);
    log.scrollTop = log.scrollHeight;
  }

  add(thought, content) {
    if (thought) this.reasoning.hidden = false;
    follow(() => {
      if (thought) this.thought.append(thought);
      if (content) this.content.append(content);
    });
  }

  remark(className, text) {
    follow(() => this.box.append(element("p", className, text)));
  }
}

// The page is laid out once a frame, however fast the tokens come.
let isFollowing = null;
function follow(change) {
  if (isFollowing === null) {
    isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
    requestAnimationFrame(() => {
      if (isFollowing) log.scrollTop = log.scrollHeight;
      isFollowing = null;
    });
  }
  change();
}

function call(question, adapter, signal) {
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const body = {
    model: adapter || "default:default", // "default" alone may mean an adapter
    temperature: number("temperature") ?? undefined,
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
  if (takes === "text") return request("v1/completions", { body: { ...body, prompt: question.content }, signal });
  return request("v1/chat/completions", { body: { ...body, messages: [...history, question] }, signal });
}

async function converse(text, signal) {
  const question = { role: "user", content: text };
  const [adapter, turns, sentAt] = [picker.value, history, performance.now()];
  new Bubble("user", text);
  const reply = new Bubble("assistant");
  const waiting = element("p", "note", "Waiting for the first token…");
  reply.box.append(waiting);
  let first, last, ending;
  try {
    for await (const { choices, usage } of events(await call(question, adapter, signal))) {
      const [{ delta, text, finish_reason }] = choices;
      waiting.remove();
      reply.add(delta?.reasoning_content, delta?.content ?? text);
      last = { tokens: usage.completion_tokens, seconds: (performance.now() - sentAt) / 1e3 };
      first ??= last;
      ending = { length: "cut at the limit", abort: "stopped" }[finish_reason];
    }
  } catch (error) {
    if (signal.aborted) ending = "stopped";
    else reply.remark("error", error.message);
  }
  waiting.remove();
  reply.remark("note", [adapter && `adapter ${adapter}`, ...(first ? timings(first, last) : []), ending].filter(Boolean).join(" · "));
  if (first) turns.push(question, { role: "assistant", content: reply.content.textContent });
  else if (!signal.aborted) byId("prompt").value ||= text;
}

function timings(first, last) {
  const seconds = last.seconds - first.seconds;
  const rate = seconds > SHORTEST_TIMING_SECONDS && `${rounded((last.tokens - first.tokens) / seconds)} tokens/s`;
  return [counted(last.tokens, "token"), `first in ${duration(first.seconds)}`, rate];
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = byId("prompt").value;
  if (underWay || !text.trim()) return;
  byId("prompt").value = "";
  underWay = new AbortController();
  write("send", "Stop");
  await converse(text, underWay.signal);
  underWay = null;
  write("send", "Send");
});
byId("send").addEventListener("click", (event) => {
  if (!underWay) return;
  event.preventDefault();
  underWay.abort();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  underWay?.abort();
  history = [];
  log.replaceChildren();
});
