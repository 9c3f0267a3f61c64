// Draws the report from its data. Text from a log only ever becomes a text node, and never reaches plotly,
// which would read it as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, charts, more, lead, evaluations } = JSON.parse(byId("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const seriesColour = (index) => colour("series").split(/,\s*/)[index % 8];
const figure = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : "none");
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"], ["longdashdot", "double"]];

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

function list(items) {
  return items.length > 0 && element("ul", "quiet", ...items.map((item) => element("li", "", item)));
}

function runCard(run, index) {
  const dot = runs.length > 1 && element("span", "dot");
  if (dot) dot.style.background = `var(--run-${index % 8})`;
  const [, opening, rest] = run.summary.match(/^([^:.]*[:.]?)(.*)$/s);
  const findings = run.findings.map((finding) => {
    const place = charts.findIndex((chart) => chart.metrics.includes(finding.metric));
    const link = Object.assign(element("a", "", finding.where), place < 0 ? {} : { href: `#chart-${place}` });
    const title = element("header", "", element("b", "", `${finding.severity}: ${finding.code}`), link);
    const body = [element("p", "", finding.evidence), element("p", "quiet", finding.advice)];
    return element("div", `finding ${finding.severity}`, title, ...body);
  });
  return element(
    "article",
    "card",
    element("header", "", dot, element("h1", "", run.name), element("span", "quiet", run.heading)),
    element("p", `verdict ${run.verdict}`, element("b", "", opening), rest),
    ...(findings.length ? findings : [element("p", "", "No findings among what could be checked.")]),
    list(run.notes),
    run.columns.length > 0 && element("details", "", element("summary", "", "Columns"), list(run.columns)),
    run.not_checked.length > 0 && element("details", "", element("summary", "", "Not checked"), list(run.not_checked)),
  );
}

/** A centred moving mean, which does not lag behind the values. */
function smoothed(values, reach) {
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, index) => {
    const [from, to] = [Math.max(0, index - reach), Math.min(values.length, index + reach + 1)];
    return (sums[to] - sums[from]) / (to - from);
  });
}

function traces({ line, metric, tone, dash, shown }) {
  if (!shown) return [];
  const isExact = metric === "learning_rate" || line.x.length < 15;
  const reach = isExact ? 0 : Math.round((line.x.length * byId("smoothing").value) / 120);
  const color = seriesColour(tone);
  const faint = { x: line.x, mode: "lines", line: { color, width: 1 }, opacity: 0.28, hoverinfo: "skip" };
  const band = { ...faint, line: { width: 0 }, fillcolor: `${color}30` };
  const behind = line.low
    ? [{ ...band, y: line.low }, { ...band, y: line.high, fill: "tonexty" }]
    : reach ? [{ ...faint, y: line.y }] : [];
  const main = {
    x: line.x,
    y: smoothed(line.y, reach),
    customdata: line.y,
    mode: line.x.length < 15 ? "lines+markers" : "lines",
    line: { color, width: 2, dash: DASHES[dash][0] },
    hovertemplate: "%{customdata}<extra></extra>",
  };
  return [...behind, main];
}

/** A band for each finding about this chart, and its code above. */
function marks(chart) {
  const found = runs.flatMap((run, index) =>
    run.findings.filter((finding) => chart.metrics.includes(finding.metric)).map((finding) => ({ ...finding, index })),
  );
  const named = found.filter((a, at) => found.findIndex((b) => a.code === b.code && a.index === b.index) === at);
  const tone = (finding) => (runs.length > 1 ? seriesColour(finding.index) : colour(finding.severity));
  return {
    shapes: named.map((finding) => ({
      type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, x0: finding.steps[0], x1: finding.steps[1],
      fillcolor: `${tone(finding)}14`,
      line: { color: tone(finding), width: finding.steps[0] === finding.steps[1] ? 1.5 : 0 },
    })),
    annotations: named.map((finding, row) => ({
      text: finding.code, x: finding.steps[0], y: 1, yref: "paper", yanchor: "bottom", yshift: 13 * row,
      xanchor: finding.steps[0] > 0.7 * chart.lastStep ? "right" : "left",
      showarrow: false, borderpad: 0, font: { size: 11, color: tone(finding) },
    })),
  };
}

function draw(chart) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
  const { shapes, annotations } = marks(chart);
  const layout = {
    shapes, annotations,
    xaxis: { ...axis, exponentformat: "none" },
    yaxis: axis,
    margin: { l: 44, r: 14, t: 10 + 13 * annotations.length, b: 26 },
    font: { color: colour("quiet"), size: 11, family: "system-ui, sans-serif" },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    paper_bgcolor: colour("card"), plot_bgcolor: colour("card"),
    showlegend: false, hovermode: "x unified", uirevision: true,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // or a finger could not scroll
  };
  Plotly.react(chart.plot, chart.lines.flatMap(traces), layout, { displayModeBar: false, responsive: true, showTips: false });
}

// A chart is drawn when it comes into view, and again only if what it shows has changed.
const inView = new Set();
const drawIfStale = (chart) => chart.isStale && (draw(chart), (chart.isStale = false));
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    inView[isIntersecting ? "add" : "delete"](target.chart);
    if (isIntersecting) drawIfStale(target.chart);
  }
}, { rootMargin: "300px" });

function redraw() {
  for (let index = 0; index < 8; index++) document.body.style.setProperty(`--run-${index}`, seriesColour(index));
  for (const chart of [...charts, ...more]) chart.isStale = true;
  inView.forEach(drawIfStale);
}

function chartCard(chart, id) {
  const isSingle = runs.length === 1;
  chart.lines = runs.flatMap((run, index) =>
    chart.metrics.filter((metric) => Object.hasOwn(run.lines, metric)).map((metric, place) => {
      const name = metric.replace(/^rewards\/(.+)\/mean$/, "$1");
      return {
        line: run.lines[metric], metric,
        label: isSingle ? name : chart.metrics.length > 1 ? `${run.name}: ${name}` : run.name,
        tone: isSingle ? place : index,
        dash: isSingle ? 0 : place % DASHES.length,
        shown: isSingle || !/_(min|max)_|\/(min|max)_|^time\//.test(metric),
      };
    }),
  );
  chart.lastStep = Math.max(...chart.lines.map(({ line }) => line.x.at(-1)));
  chart.plot = Object.assign(element("div", "plot"), { chart });
  watcher.observe(chart.plot);
  const keys = chart.lines.map((entry) => {
    const swatch = element("i", "");
    Object.assign(swatch.style, { color: `var(--run-${entry.tone % 8})`, borderTopStyle: DASHES[entry.dash][1] });
    const key = Object.assign(element("button", "", swatch, entry.label), { ariaPressed: entry.shown });
    key.onclick = () => ((key.ariaPressed = entry.shown = !entry.shown), draw(chart));
    return key;
  });
  const card = element("div", "card", element("h3", "", chart.title), chart.plot, element("div", "legend", ...keys));
  return Object.assign(card, { id });
}

function turns(said) {
  return said.map(([role, text]) => element("div", "turn", element("span", "quiet", role), element("pre", "", text)));
}

function completionCard({ advantage, reward, rewards, tokens, finished, failure, turns: said }) {
  const parts = Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
  const facts = [`reward ${figure(reward)}`, ...(parts.length > 1 ? parts : []), `${tokens} tokens`];
  const header = element(
    "header", "",
    element("b", advantage > 0 ? "up" : advantage < 0 ? "down" : "", `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`),
    element("span", "quiet", facts.join(" · ")),
    (failure || !finished) && element("span", "down", failure ? `failed: ${failure}` : "cut off"),
  );
  return element("div", "card", header, ...turns(said));
}

function showGroup() {
  const isUntied = (group) => group.completions.some((completion) => completion.advantage);
  const groups = runs[byId("run").value].samples.filter((group) => !byId("untied").checked || isUntied(group));
  byId("group").max = Math.max(0, groups.length - 1);
  const group = groups[byId("group").value];
  byId("place").textContent = group ? `step ${group.step}, group ${group.group + 1}` : "no groups";
  const ranked = group ? [...group.completions].sort((a, b) => b.advantage - a.advantage) : [];
  const prompt = group ? [element("div", "card", element("h3", "", "Prompt"), ...turns(group.prompt))] : [];
  byId("completions").replaceChildren(...prompt, ...ranked.map(completionCard));
}

document.title = `${lead?.name ?? runs.map((run) => run.name).join(", ")} · Burnish`;
byId("curves").hidden = !runs.length;
byId("runs").append(...runs.map(runCard));
byId("charts").append(...charts.map((chart, index) => chartCard(chart, `chart-${index}`)));
byId("more").lastChild.append(...more.map((chart, index) => chartCard(chart, `other-${index}`)));
byId("more").hidden = !more.length;
byId("more").open = !charts.length;
byId("smoothing").oninput = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
redraw();

runs.forEach((run, index) => run.samples.length && byId("run").add(new Option(run.name, index)));
if (byId("run").length) {
  byId("samples").hidden = false;
  byId("run-choice").hidden = byId("run").length < 2;
  for (const id of ["run", "untied", "group"]) byId(id).oninput = showGroup;
  byId("previous").onclick = () => (byId("group").stepDown(), showGroup());
  byId("next").onclick = () => (byId("group").stepUp(), showGroup());
  showGroup();
}
