// A decode step's time, in its parts, beside the time that DRAM needs for the same bytes.

import { byId, counted, duration, percent, rounded, size, write } from "./show.js";

const MEAN_SECONDS = 3; // of decoding, however long ago it was
const FIELDS = ["steps", "sequences", "tokens", "seconds", "engine_seconds", "handoff_seconds", "engine_bytes"];
const totalsOf = (value) => Object.fromEntries(FIELDS.map((name) => [name, value(name)]));

let marks = [];

function recent(counts) {
  const now = totalsOf((name) => counts[`timed_${name}`]);
  if (!marks.length || now.steps < marks.at(-1).steps) marks = [totalsOf(() => 0)];
  if (now.steps > marks.at(-1).steps) marks.push(now);
  while (marks.length > 2 && marks[1].seconds <= now.seconds - MEAN_SECONDS) marks.shift();
  return totalsOf((name) => now[name] - marks[0][name]);
}

export function showSplit({ counts, runner, dram_bytes_per_second: dramRate }) {
  const sum = recent(counts);
  byId("time-empty").hidden = sum.steps > 0;
  byId("time-figures").hidden = !sum.steps;
  if (!sum.steps) return;

  const step = sum.seconds / sum.steps;
  const bytes = sum.engine_bytes / sum.steps;
  const experts = sum.engine_seconds / sum.steps;
  const handoff = sum.handoff_seconds / sum.steps;
  const limit = dramRate ? bytes / dramRate : null;
  const parts = { experts, runner: Math.max(0, step - experts - handoff), handoff, limit };
  for (const [name, seconds] of Object.entries(parts)) {
    write(`${name}-time`, seconds === null ? "not measured" : duration(seconds));
    write(`${name}-share`, seconds === null ? "" : percent(seconds / step));
    byId(`${name}-bar`).style.width = `${(100 * seconds) / Math.max(step, limit)}%`;
  }

  for (const part of document.querySelectorAll(".if-limit")) part.hidden = limit === null;

  const streams = sum.sequences / sum.steps;
  const tokens = sum.tokens / sum.sequences; // of one stream, in one step
  const rate = `${rounded(tokens / step)} tokens/s${streams === 1 ? "" : ` in each of ${rounded(streams)} streams`}`;
  write("runner-name", runner.device === "cpu" ? "Attention and the rest, on the CPU" : "GPU, with scheduling");
  write("step-time", duration(step));
  write("step-rate", tokens > 1 ? `${rate}, at ${rounded(tokens)} tokens a step` : rate);
  write("time-note", `The mean of the last ${counted(sum.steps, "decode step")}. ${reading(bytes, experts, dramRate)}`);
}

function reading(bytes, seconds, dramRate) {
  if (!bytes) return "The CPU read no experts.";
  const rate = bytes / seconds;
  const reached = `The CPU reads ${size(bytes)} of experts in each, at ${size(rate)}/s`;
  if (!dramRate) return `${reached}. This server did not time its DRAM; kt-bench limits does.`;
  const cause = rate > dramRate ? ", so some come from its caches" : "";
  return `${reached}: ${percent(rate / dramRate)} of the ${size(dramRate)}/s measured for this machine's DRAM${cause}.`;
}
