// Zooming, pointing and choosing.

const lanes = $("#lanes"), brush = $("#brush"), tip = $("#tip");
const NARROWEST_S = 0.002, DRAG_PX = 5;
let press = null;

function draw() {
  view.right = lanes.clientWidth - 1;
  view.left = Math.min(timeline.lanes.some((lane) => lane.label) ? 140 : 60, view.right / 4);
  drawAxis($(".axis"));
  if (requests.length) drawRequests($("#requests"));
  document.querySelectorAll(".lane").forEach((canvas, i) => drawLane(canvas, timeline.lanes[i]));
  Object.assign(lanes.dataset, {from: view.from, until: view.until});
}

function look(from, until) {
  const length = Math.min(Math.max(until - from, NARROWEST_S), timeline.length_s);
  view.from = clamp(from, 0, timeline.length_s - length);
  view.until = view.from + length;
  draw();
}

const zoom = (factor, at = (view.from + view.until) / 2) => look(at - (at - view.from) * factor, at + (view.until - at) * factor);
const pan = (share) => look(view.from + share * (view.until - view.from), view.until + share * (view.until - view.from));

function lookAround(from, until) {
  const margin = Math.max(until - from, 0.25);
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
  const at = timeline.started_s === null ? `${toTime(x).toFixed(3)} s` : `${clock(toTime(x)).slice(0, 19)}Z`;
  tip.replaceChildren(...[`At ${at}`, ...canvas.describe(x, y)].map((line) => html("div", {}, line)));
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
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
  const {zoom: factor, pan: share, request: id} = target.dataset, finding = target.closest("[data-cause]");
  if (factor) zoom(Number(factor));
  else if (share) pan(Number(share));
  else if (id) goTo(byNumber.get(Number(id)));
  else if (target.id === "whole") look(0, Infinity);
  // Opening the evidence, or selecting a command to copy, should not jump to the timeline.
  else if (finding && !target.closest("summary") && getSelection().isCollapsed) showMoment(timeline.moments[finding.dataset.cause]);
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
lanes.addEventListener("wheel", wheel, {passive: false});
addEventListener("pointermove", hover);
addEventListener("pointerup", release);
addEventListener("pointercancel", () => { press = null; });
addEventListener("click", click);
addEventListener("resize", draw);
$("#number")?.addEventListener("change", enterNumber);

if (requests.length) choose(requests.reduce((slowest, request) => took(request) > took(slowest) ? request : slowest));
draw();
