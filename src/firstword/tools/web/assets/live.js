// The Live page.

import { getJson } from "./api.js";
import { byId, count, duration, element, percent } from "./dom.js";

const EVERY_MS = 1000;
const WATERFALL_ROWS = 30;
const CHART_OPTIONS = { responsive: true, displayModeBar: false };

let paused = false;
let plotly = null;
let wake = () => {};

// It is megabytes, so no other page loads it.
function loadPlotly() {
  plotly ??= new Promise((resolve, reject) => {
    const script = element("script");
    script.src = "assets/plotly.min.js";
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      plotly = null;
      reject(new Error("The charts could not be loaded."));
    };
    document.head.append(script);
  });
  return plotly;
}

function tile(name, figure, remark, verdict = "") {
  const parts = [element("dd", `figure ${verdict}`, figure), element("dd", "quiet", remark)];
  return element("div", "card", element("dt", "", name), ...parts);
}

function tiles(now) {
  const or = (value, format) => (value === null ? "–" : format(value));
  const target = duration(now.target.ttft_ms);
  const waits = Object.entries(now.ttft_ms).map(([name, ms]) => {
    if (ms === null) return tile(`First token, ${name}`, "–", `target ${target}`);
    const [word, verdict] = ms <= now.target.ttft_ms ? ["within", "good"] : ["over", "bad"];
    return tile(`First token, ${name}`, duration(ms), `${word} the ${target} target`, verdict);
  });
  const failed = now.failures ? `, ${count(now.failures)} unanswered` : "";
  return [
    ...waits,
    tile("On target", or(now.on_target, percent), `of ${count(now.requests)}${failed}`),
    tile("Load", `${now.requests_per_s.toFixed(2)}/s`, `${count(now.tokens_per_s)} tokens/s out`),
    tile("Streaming", count(now.streaming), `${count(now.reading_ahead)} reading ahead`),
    tile("Queue", count(now.waiting), `p95 wait ${or(now.queue_ms.p95, duration)}`),
    tile("Cache hits", or(now.cached_share, percent), `the cache is ${percent(now.cache_filled)} full`),
  ];
}

function colour(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`);
}

function layout(yaxis, more) {
  const axis = { gridcolor: colour("well"), zeroline: false, fixedrange: true, automargin: true };
  return {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", color: colour("quiet") },
    margin: { l: 8, r: 8, t: 8, b: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, ticksuffix: " s", ticklabelstandoff: 8, title: { text: "From now", standoff: 6 } },
    yaxis: { ...axis, ...yaxis },
    ...more,
  };
}

function firstTokens({ latest, target, ttft_ms }) {
  const answered = latest.filter((each) => each.outcome === "ok");
  const dots = {
    name: "A request",
    mode: "markers",
    cliponaxis: false,
    x: answered.map((each) => each.arrival_s),
    y: answered.map((each) => each.ttft_ms),
    marker: { color: colour("first"), size: 7, opacity: 0.8 },
    hovertemplate: "%{y:,.0f} ms<extra></extra>",
  };
  const level = (name, ms, color, dash) => {
    const line = { color: colour(color), dash, width: 1.5 };
    return { name, x: [latest[0].arrival_s, 0], y: [ms, ms], mode: "lines", line };
  };
  const levels = [
    level("p50", ttft_ms.p50, "prefill", "solid"),
    level("p95", ttft_ms.p95, "queue", "solid"),
    level("Target", target.ttft_ms, "ink", "dash"),
  ];
  return [[dots, ...levels], layout({ rangemode: "tozero", ticksuffix: " ms", tickformat: "," })];
}

function waterfall({ latest }) {
  const rows = latest.slice(-WATERFALL_ROWS);
  let starts = rows.map((each) => each.arrival_s);
  const bars = Object.entries({ Queue: "queue", Prompt: "prefill", Stream: "stream" }).map(
    ([name, kind]) => {
      const [base, x] = [starts, rows.map((each) => each[`${kind}_ms`] / 1000)];
      starts = base.map((start, row) => start + x[row]);
      const hovertext = rows.map((each) => {
        const prompt = `${count(each.cached_tokens)} of ${count(each.prompt_tokens)} tokens cached`;
        return `${name} ${duration(each[`${kind}_ms`])}; ${prompt}`;
      });
      const marker = { color: colour(kind), line: { width: 0 } };
      return { type: "bar", orientation: "h", name, base, x, marker, hovertext, hoverinfo: "text" };
    },
  );
  const failed = rows.flatMap((each, row) => (each.outcome === "ok" ? [] : [row]));
  const crosses = {
    name: "Unanswered",
    mode: "markers",
    x: failed.map((row) => starts[row]),
    y: failed,
    hovertext: failed.map((row) => rows[row].outcome),
    hoverinfo: "text",
    marker: { symbol: "x", color: colour("bad") },
  };
  const yaxis = { visible: false, range: [Math.max(rows.length, WATERFALL_ROWS / 2), -1] };
  return [[...bars, crosses], layout(yaxis, { barmode: "overlay", bargap: 0.3 })];
}

function decision({ time_s, summary, reason, findings, gates }) {
  const time = new Date(1000 * time_s).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const facts = [reason, ...findings].map((line) => element("li", "", line));
  const verdicts = gates.map(({ name, passed, evidence }) => {
    const word = element("b", passed ? "good" : "bad", passed ? "Passed " : "Failed ");
    return element("li", "", word, `${name}: ${evidence}.`);
  });
  const heading = element("p", "", element("b", "", summary), element("span", "quiet", ` ${time}`));
  return element("article", "card", heading, element("ul", "", ...facts, ...verdicts));
}

function showTuning(tuning) {
  byId("tuning").hidden = !tuning;
  if (!tuning) return;
  byId("tuning-state").textContent = tuning.state;
  byId("decisions").replaceChildren(...tuning.decisions.map(decision));
}

async function refresh() {
  const now = await getJson("pages/live", { window: byId("window").value });
  byId("tiles").replaceChildren(...tiles(now));
  showTuning(now.tuning);
  byId("charts").hidden = !now.requests;
  byId("idle").hidden = Boolean(now.requests);
  if (!now.requests) return;
  const { react } = await loadPlotly();
  await react("ttft-chart", ...firstTokens(now), CHART_OPTIONS);
  await react("waterfall", ...waterfall(now), CHART_OPTIONS);
}

function setPaused(value) {
  paused = value;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  wake();
}

byId("pause").onclick = () => setPaused(!paused);
byId("window").onchange = () => setPaused(false);

export async function enter(signal) {
  while (!signal.aborted) {
    if (!paused && !document.hidden) {
      byId("live-error").textContent = await refresh().then(() => "", (error) => error.message);
    }
    await new Promise((resolve) => setTimeout((wake = resolve), EVERY_MS));
  }
}
