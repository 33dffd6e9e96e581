// The timeline under a reply: the server's `timings`, and what the browser saw beyond them.

import { bar, count, duration, element, rate } from "./dom.js";

// Parts are [kind, size, words].
function row(name, figure, parts, scale) {
  return [
    element("span", "name", `${name} `, element("b", "", figure)),
    bar(parts, scale),
    element("span", "legend", ...parts.map(([kind, , words]) => element("span", kind, words))),
  ];
}

function missInWords({ message, character, advice }) {
  const place = message === null ? "the tools" : `message ${message + 1}`;
  return `Cache miss in ${place}, at character ${count(character)}. ${advice}`;
}

// The first token's bars share the conversation's scale, so that replies can be compared.
export function replyTimeline({ ttftMs, totalMs, timings, usage }) {
  const timed = (kind, name, ms) => [kind, ms, `${name} ${duration(ms)}`];
  const cached = usage.prompt_tokens_details.cached_tokens;
  const unseen = usage.prompt_tokens - cached;
  const pace = timings.tpot_ms ? ` at ${rate(1000 / timings.tpot_ms)} a second` : "";
  const waiting = [
    timed("network", "network", Math.max(0, ttftMs - timings.ttft_ms)),
    timed("queue", "queue", timings.queue_ms),
    timed("prefill", "prompt", timings.tokenize_ms + timings.prefill_ms),
  ];
  const prompt = [
    ["cached", cached, `${count(cached)} cached`],
    ["prefill", unseen, `${count(unseen)} new`],
  ];
  const whole = [
    ["first", ttftMs, "first token"],
    ["stream", totalMs - ttftMs, `${count(usage.completion_tokens)} tokens${pace}`],
  ];
  return element(
    "div",
    "timeline card",
    ...row("First token", duration(ttftMs), waiting),
    ...row("Prompt", `${count(usage.prompt_tokens)} tokens`, prompt, usage.prompt_tokens),
    ...row("Whole reply", duration(totalMs), whole, totalMs),
    timings.cache_miss ? element("p", "miss", missInWords(timings.cache_miss)) : "",
  );
}
