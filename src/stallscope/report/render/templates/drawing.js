// What the timeline's other scripts share. All are joined into one module, this one first.

const timeline = JSON.parse(document.getElementById("timeline-data").textContent);
const $ = (selector) => document.querySelector(selector);

// The seconds in view, and the pixels that they take.
const view = {from: 0, until: timeline.length_s, left: 0, right: 0, moment: null, request: null};
const toX = (time) => view.left + (view.right - view.left) * (time - view.from) / (view.until - view.from);
const toTime = (x) => view.from + (view.until - view.from) * (x - view.left) / (view.right - view.left);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const within = (time) => clamp(toX(time), view.left, view.right);
const fill = (name) => `url(#${timeline.fills[name]})`;
const box = (x, y, width, height) => `M${x.toFixed(1)} ${y.toFixed(1)}h${width.toFixed(1)}v${height.toFixed(1)}h${(-width).toFixed(1)}z`;
const figure = (value) => (value < 100 ? Number(value.toPrecision(3)) : Math.round(value)).toLocaleString("en");
const duration = (seconds) => seconds < 1 ? `${figure(seconds * 1000)} ms` : `${figure(seconds)} s`;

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

function show(canvas, height, shapes) {
  const ground = svg("path", {class: "ground", d: box(view.left, 0, view.right - view.left, height)});
  const edges = view.moment ? [view.moment.start_s, view.moment.end_s].filter((time) => time >= view.from && time <= view.until) : [];
  const moment = svg("path", {class: "moment", d: edges.map((time) => `M${toX(time)} 0v${height}`).join("")});
  canvas.setAttribute("viewBox", `0 0 ${view.right + 1} ${height + 1}`);
  canvas.replaceChildren(ground, ...shapes, moment);
}

function drawAxis(canvas) {
  const step = roundUp((view.until - view.from) * 80 / (view.right - view.left));
  const digits = Math.max(0, -Math.floor(Math.log10(step)));
  const shapes = [svg("text", {x: view.left - 12, y: 12, "text-anchor": "end"}, "seconds")];
  for (let count = Math.ceil(view.from / step); toX(count * step) < view.right - 12; count++) {
    const x = toX(count * step);
    shapes.push(svg("text", {x, y: 12, "text-anchor": "middle"}, Math.abs(count * step).toFixed(digits)));
    shapes.push(svg("path", {d: `M${x} 15v5`, stroke: "var(--quiet)"}));
  }
  canvas.setAttribute("viewBox", `0 0 ${view.right + 1} 20`);
  canvas.replaceChildren(...shapes);
}
