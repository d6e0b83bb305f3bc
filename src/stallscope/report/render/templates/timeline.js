// Zooming, pointing and choosing.

const lanes = $("#lanes"), brush = $("#brush"), tip = $("#tip");
const DRAG_PX = 5;
const longestLabel = Math.max(...[...timeline.bands, ...timeline.lanes.map((lane) => lane.label)].map((label) => label.length));
let press = null;

function draw() {
  view.right = lanes.clientWidth - 1;
  view.left = clamp(LABEL_PX * longestLabel + 6, 56, Math.max(Math.min(170, view.right / 4), 56));
  drawAxis($(".axis"));
  if (requests.length) drawRequests($("#requests"));
  document.querySelectorAll(".lane").forEach((canvas, i) => drawLane(canvas, timeline.lanes[i]));
  Object.assign(lanes.dataset, {from: view.from, until: view.until});
}

function look(from, until) {
  const length = Math.min(Math.max(until - from, timeline.finest_s), timeline.length_s);
  view.from = clamp(from, 0, timeline.length_s - length);
  view.until = view.from + length;
  draw();
}

const zoom = (factor, at = (view.from + view.until) / 2) => look(at - (at - view.from) * factor, at + (view.until - at) * factor);
const pan = (share) => look(view.from + share * (view.until - view.from), view.until + share * (view.until - view.from));

function lookAround(from, until) {
  const margin = Math.max(until - from, Math.min(0.25, timeline.length_s / 200));
  look(from - margin, until + margin);
}

function choose(request) {
  view.request = request;
  $("#number").value = request.id;
  describeRequest(request);
}

function goTo(request) {
  choose(request);
  if (ended(request) < view.from || began(request) > view.until) lookAround(began(request), ended(request)); else draw();
}

function showMoment(moment) {
  view.moment = moment;
  if (byNumber.has(moment.request)) choose(byNumber.get(moment.request));
  lookAround(moment.start_s, moment.end_s);
  lanes.focus({preventScroll: true});
  $("#timeline").scrollIntoView();
}

function pointed(event) {
  const canvas = event.target.closest("#lanes > svg");
  const x = clamp(event.clientX - lanes.getBoundingClientRect().left, view.left, view.right);
  return {canvas, x, y: canvas ? event.clientY - canvas.getBoundingClientRect().top : 0};
}

function hover(event) {
  const {canvas, x, y} = pointed(event), from = press?.x ?? x;
  brush.hidden = !press && !canvas;
  Object.assign(brush.style, {left: `${Math.min(from, x)}px`, width: `${Math.abs(x - from)}px`});
  tip.hidden = Boolean(press) || !canvas?.describe;
  if (tip.hidden) return;
  const at = timeline.started_s === null ? `${counted(toTime(x), (view.until - view.from) / 1000)} ${UNIT}` : `${clock(toTime(x)).slice(0, 19)}Z`;
  tip.replaceChildren(...[`At ${at}`, ...canvas.describe(x, y)].filter(Boolean).map((line) => html("div", {}, line)));
  tip.style.left = `${clamp(event.clientX + 14, 0, Math.max(innerWidth - tip.offsetWidth - 20, 0))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
}

function release(event) {
  const began = press, {x} = pointed(event);
  press = null;
  brush.hidden = true;
  if (!began) return;
  if (Math.abs(x - began.x) >= DRAG_PX) return look(toTime(Math.min(began.x, x)), toTime(Math.max(began.x, x)));
  const request = began.canvas?.id === "requests" && requestAt(began.x, began.y);
  if (request && request !== view.request) goTo(request);
}

function click({target}) {
  const {zoom: factor, pan: share, request: id, cause} = target.dataset;
  if (factor) zoom(Number(factor));
  else if (share) pan(Number(share));
  else if (cause) showMoment(timeline.moments[cause]);
  else if (target.id === "whole") look(0, Infinity);
  else if (id) {
    goTo(byNumber.get(Number(id)));
    // The button has gone with the panel's old content.
    $("#request").focus({preventScroll: true});
  }
}

const KEYS = {"ArrowLeft": () => pan(-0.25), "ArrowRight": () => pan(0.25), "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), "0": () => look(0, Infinity)};

function key(event) {
  if (!Object.hasOwn(KEYS, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  KEYS[event.key]();
  event.preventDefault();
}

// A number that the page does not hold stands for the next one that it does, in that direction.
function enterNumber({target}) {
  const id = Number(target.value);
  const found = id < view.request.id ? requests.findLast((r) => r.id <= id) : requests.find((r) => r.id >= id);
  goTo(found ?? view.request);
}

function wheel(event) {
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 300), toTime(pointed(event).x));
  else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / (view.right - view.left));
  else return;
  event.preventDefault();
}

lanes.addEventListener("pointerdown", (event) => { press = event.button ? null : pointed(event); });
lanes.addEventListener("dblclick", () => look(0, Infinity));
lanes.addEventListener("keydown", key);
lanes.addEventListener("wheel", wheel, {passive: false});
addEventListener("pointermove", hover);
addEventListener("pointerup", release);
addEventListener("pointercancel", () => { press = null; });
addEventListener("click", click);
addEventListener("resize", draw);
$("#number")?.addEventListener("change", enterNumber);

if (requests.length) choose(requests.reduce((slowest, request) => took(request) > took(slowest) ? request : slowest));
draw();
