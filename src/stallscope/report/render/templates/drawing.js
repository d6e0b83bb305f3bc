// What the timeline's other scripts share. All are joined into one module, this one first.

const timeline = JSON.parse(document.getElementById("timeline-data").textContent);
const $ = (selector) => document.querySelector(selector);

// The width of a character of a label.
const LABEL_PX = 6.6;

// The seconds in view, and the pixels that they take.
const view = {from: 0, until: timeline.length_s, left: 0, right: 0, moment: null, request: null};
const toX = (time) => view.left + (view.right - view.left) * (time - view.from) / (view.until - view.from);
const toTime = (x) => view.from + (view.until - view.from) * (x - view.left) / (view.right - view.left);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const within = (time) => clamp(toX(time), view.left, view.right);
const fill = (name) => `url(#${timeline.fills[name]})`;
const box = (x, y, width, height) => `M${x.toFixed(1)} ${y.toFixed(1)}h${width.toFixed(1)}v${height.toFixed(1)}h${(-width).toFixed(1)}z`;
const figure = (value) => (value < 100 ? Number(value.toPrecision(3)) : Math.round(value)).toLocaleString("en");
const duration = (seconds) => seconds < 1e-3 ? `${figure(seconds * 1e6)} µs` : seconds < 1 ? `${figure(seconds * 1000)} ms` : `${figure(seconds)} s`;

// Strings become text nodes, so nothing from the run is ever parsed as markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.map((child) => typeof child === "string" ? child.replace(/\p{C}/gu, "\ufffd") : child));
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) => filled(document.createElementNS($(".fills").namespaceURI, tag), attributes, children);

// How many of the sorted values are at most this one.
function rank(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1; else high = middle;
  }
  return low;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((digit) => digit * power >= value);
}

// A label that is too long loses its middle, since names differ at either end.
function rowLabel(text, y) {
  const room = Math.floor((view.left - 5) / LABEL_PX), half = (room - 1) >> 1;
  const shown = text.length > room ? `${text.slice(0, half)}…${text.slice(half + 1 - room)}` : text;
  return svg("text", {x: view.left - 5, y, "text-anchor": "end"}, shown);
}

function show(canvas, height, shapes) {
  const ground = svg("path", {class: "ground", d: box(view.left, 0, view.right - view.left, height)});
  const edges = view.moment ? [view.moment.start_s, view.moment.end_s].filter((time) => time >= view.from && time <= view.until) : [];
  const moment = svg("path", {class: "moment", d: edges.map((time) => `M${toX(time)} 0v${height}`).join("")});
  canvas.setAttribute("viewBox", `0 0 ${view.right + 1} ${height + 1}`);
  canvas.replaceChildren(ground, ...shapes, moment);
}

// A time of day in UTC, with its date.
const clock = (time) => new Date(Math.round(1000 * (timeline.started_s + time))).toISOString();
const CLOCK_STEPS_S = [1, 2, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

// The unit of an axis that is no clock, and how many of it make a second.
const [UNIT, PER_S] = timeline.origin_s + timeline.length_s < 1 ? ["ms", 1000] : ["s", 1];
const counted = (time, step) => Math.abs((timeline.origin_s + time) * PER_S).toFixed(Math.max(0, -Math.floor(Math.log10(step * PER_S) + 1e-9)));

// The ticks' distance, the time that they count from, and their text.
function ticks(least) {
  if (timeline.started_s === null) {
    const step = roundUp(least);
    return {unit: UNIT === "s" ? "seconds" : UNIT, step, zero: -timeline.origin_s, text: (time) => counted(time, step)};
  }
  const step = CLOCK_STEPS_S.find((one) => one >= least) ?? 86400 * Math.ceil(least / 86400);
  const text = (time) => clock(time).includes("T00:00:00") ? clock(time).slice(0, 10) : clock(time).slice(11, step < 60 ? 19 : 16);
  return {unit: "UTC", step, zero: -timeline.started_s, text};
}

function drawAxis(canvas) {
  const {unit, step, zero, text} = ticks((view.until - view.from) * 80 / (view.right - view.left));
  const shapes = [svg("text", {x: 0, y: 12}, unit)], taken = LABEL_PX * unit.length + 4;
  for (let count = Math.ceil((view.from - zero) / step); toX(zero + count * step) < view.right - 12; count++) {
    const x = toX(zero + count * step), label = text(zero + count * step), half = LABEL_PX * label.length / 2;
    if (x - half > taken && x + half <= view.right) shapes.push(svg("text", {x, y: 12, "text-anchor": "middle"}, label));
    shapes.push(svg("path", {d: `M${x} 15v5`, stroke: "var(--quiet)"}));
  }
  canvas.setAttribute("viewBox", `0 0 ${view.right + 1} 20`);
  canvas.replaceChildren(...shapes);
}
