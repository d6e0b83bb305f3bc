// The lane of the requests, and the panel with the budget of one.

const requests = timeline.requests;
const byNumber = new Map(requests.map((request) => [request.id, request]));
const bandRows = timeline.bands.map((_, band) => 1 + Math.max(0, ...requests.filter((request) => request.band === band).map((request) => request.row)));
const rowCount = bandRows.reduce((sum, rows) => sum + rows);
const ROW_PX = Math.min(clamp(130 / rowCount, 4, 22), 260 / rowCount);
// Each band has room for its label, and a gap below it.
const BAND_GAP_PX = 6;
const bandTops = bandRows.reduce((tops, rows) => [...tops, tops.at(-1) + Math.max(rows * ROW_PX, 14) + BAND_GAP_PX], [0]);
const topOf = (request) => bandTops[request.band] + request.row * ROW_PX;
const began = (request) => request.parts[0][1];
const ended = (request) => request.parts.at(-1)[2];
const took = (request) => ended(request) - began(request);

function strip(request, start, end, margin = 0) {
  if (end < view.from || start > view.until) return "";
  const width = within(end) - within(start);
  return box(within(start), topOf(request), Math.max(width - (width > 4 ? margin : 0), .7), Math.max(ROW_PX - (ROW_PX > 3), 1));
}

function drawRequests(canvas) {
  const paths = new Map(), outline = (request) => strip(request, began(request), ended(request));
  for (const request of requests) {
    for (const [name, start, end] of request.parts) {
      paths.set(name, (paths.get(name) ?? "") + strip(request, start, end, end > ended(request) - took(request) / 100));
    }
  }
  const delayers = view.request.delays.map((delay) => byNumber.get(delay.request)).filter(Boolean);
  const between = bandTops.slice(1, -1).map((top) => box(view.left, top - BAND_GAP_PX, view.right - view.left, BAND_GAP_PX));
  show(canvas, bandTops.at(-1) - BAND_GAP_PX, [
    svg("path", {fill: "var(--paper)", d: between.join("")}),
    ...timeline.bands.map((name, band) => rowLabel(name, bandTops[band] + 11)),
    ...[...paths].map(([name, d]) => svg("path", {fill: fill(name), d})),
    svg("path", {class: "chosen delayer", d: delayers.map(outline).join("")}),
    svg("path", {class: "chosen", d: outline(view.request)}),
  ]);
  canvas.describe = (x, y) => {
    const request = requestAt(x, y);
    return request ? [`request ${request.id}: ${duration(took(request))}`] : [];
  };
}

// The nearest within a few pixels, since a request may be thinner than one.
function requestAt(x, y) {
  const distance = (request) => Math.hypot(
    x - clamp(x, toX(began(request)), toX(ended(request))),
    y - clamp(y, topOf(request), topOf(request) + ROW_PX),
  );
  const nearest = requests.reduce((best, request) => distance(request) < distance(best) ? request : best);
  return distance(nearest) <= 4 ? nearest : null;
}

function describeRequest(request) {
  const row = (seconds, ...cells) => html("tr", {}, ...cells.map((cell) => html("td", {}, ...cell)), html("td", {class: "number"}, seconds ? duration(seconds) : ""));
  const swatch = (name) => svg("svg", {width: 14, height: 12}, svg("rect", {width: 14, height: 12, fill: fill(name)}));
  const who = ({who, request: id}) => byNumber.has(id) ? html("button", {class: "link", "data-request": id}, who) : who;
  const facts = [
    request.failure && `failed: ${request.failure}`,
    timeline.bands[request.band],
    request.class_name && `class ${request.class_name}`,
    request.prompt_tokens && `${figure(request.prompt_tokens)} tokens in`,
    request.tokens && `${figure(request.tokens)} out`,
    request.ttft_s !== null && `TTFT ${duration(request.ttft_s)}`,
    request.longest_gap_s && `longest gap ${duration(request.longest_gap_s)}`,
  ];
  const budget = request.budget.length
    ? request.budget.map(([phase, state, seconds]) => row(seconds, [swatch(`${phase}: ${state}`)], [`${phase}: ${state}`]))
    : request.parts.map(([name, start, end]) => row(end - start, [swatch(name)], [name]));
  const delays = request.delays.map((delay) => row(delay.seconds, [delay.why, html("div", {class: "quiet"}, who(delay))]));
  $("#request").replaceChildren(
    html("h3", {}, `Request ${request.id} took ${duration(took(request))}`),
    html("p", {class: "quiet"}, facts.filter(Boolean).join("; ")),
    html("table", {class: "own"}, ...budget),
    ...request.budget.length ? [html("h3", {}, "What delayed it"), delays.length ? html("table", {class: "delays"}, ...delays) : html("p", {}, "Nothing: its time went to its own work and its transit.")] : [],
  );
}
