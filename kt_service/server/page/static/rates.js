// The tiles: each has a figure for now, and its last two minutes.

import { byId, percent, rounded, size, whole, write } from "./show.js";

const PAST_SECONDS = 120;
const SHORTEST_PLOT_SECONDS = 10;
const MEAN_SECONDS = 3;

let samples = [];

export function forgetRates() {
  samples = [];
}

export function showRates({ seconds, counts }) {
  const last = samples.at(-1);
  const hasRestarted = last && ["generated_tokens", "prefilled_tokens"].some((name) => counts[name] < last.counts[name]);
  samples = samples.filter((sample) => !hasRestarted && sample.seconds > seconds - PAST_SECONDS && sample.seconds < seconds);

  const before = samples.findLast((sample) => sample.seconds <= seconds - MEAN_SECONDS) ?? samples[0];
  const rate = (name) => before && (counts[name] - before.counts[name]) / (seconds - before.seconds);
  const ratio = (part, all) => (rate(all) > 0 ? rate(part) / rate(all) : undefined);
  const figures = {
    "output-rate": rate("generated_tokens"),
    "prefill-rate": rate("prefilled_tokens"),
    running: counts.running,
    cache: counts.used_tokens / (counts.cache_tokens || 1),
    "hit-rate": ratio("resident_hits", "expert_choices"),
    "draft-gain": ratio("undrafted_seconds", "drafted_seconds"),
  };
  samples.push({ seconds, counts, figures });

  const cached = percent(counts.cached_tokens / (counts.prompt_tokens || 1));
  showTile("output-rate", rounded, `${whole(counts.generated_tokens)} since the start`);
  showTile("prefill-rate", rounded, `${cached} of prompt tokens were cached`);
  showTile("running", whole, `${whole(counts.waiting)} waiting; room for ${whole(counts.most_running)} at once`);
  showTile("cache", percent, `${whole(counts.used_tokens)} of ${whole(counts.cache_tokens)} tokens`, 1);
  showTile("hit-rate", percent, `room for ${whole(counts.resident_slots)} experts, in ${size(counts.resident_bytes)}`, 1);
  byId("hit-rate-tile").hidden = !counts.resident_slots && !counts.expert_choices;

  const lately = ratio("accepted_draft_tokens", "draft_tokens");
  const ever = `${percent(counts.accepted_draft_tokens / (counts.draft_tokens || 1))} accepted since the start`;
  showTile("draft-gain", (gain) => `${gain.toFixed(2)}×`, lately === undefined ? ever : `${percent(lately)} accepted`);
  byId("draft-gain-tile").hidden = !counts.draft_tokens;
}

function showTile(id, format, note, full) {
  const now = samples.at(-1);
  write(id, now.figures[id] === undefined ? "–" : format(now.figures[id]));
  write(`${id}-note`, note);

  const known = samples.filter((sample) => sample.figures[id] !== undefined);
  const top = full ?? (Math.max(0, ...known.map((sample) => sample.figures[id])) || 1);
  const span = Math.max(SHORTEST_PLOT_SECONDS, now.seconds - (known[0] ?? now).seconds);
  const x = (sample) => 100 - (100 * (now.seconds - sample.seconds)) / span;
  const points = known.map((sample) => `${x(sample)},${29 - (27 * sample.figures[id]) / top}`);
  const [area, line] = byId(`${id}-past`).children;
  area.setAttribute("points", known.length ? `${x(known[0])},30 ${points.join(" ")} 100,30` : "");
  line.setAttribute("points", points.join(" "));
}
