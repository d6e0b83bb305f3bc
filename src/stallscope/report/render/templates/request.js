// The lane of the requests, and the panel with the budget of one.

const journeys = chronicle.journeys;
const byNumber = new Map(journeys.map((journey) => [journey.request, journey]));
const rowCount = 1 + Math.max(0, ...journeys.map((journey) => journey.row));
const ROW_PX = Math.min(clamp(130 / rowCount, 4, 22), 260 / rowCount);
const began = (journey) => journey.parts[0][1];
const ended = (journey) => journey.parts.at(-1)[2];
const took = (journey) => ended(journey) - began(journey);

function strip(row, start, end, margin = 0) {
  if (end < view.from || start > view.until) return "";
  const width = within(end) - within(start);
  return box(within(start), row * ROW_PX, Math.max(width - (width > 4 ? margin : 0), .7), Math.max(ROW_PX - (ROW_PX > 3), 1));
}

function drawRequests(canvas) {
  const paths = new Map(), outline = (journey) => strip(journey.row, began(journey), ended(journey));
  for (const journey of journeys) {
    for (const [name, start, end] of journey.parts) {
      paths.set(name, (paths.get(name) ?? "") + strip(journey.row, start, end, end > ended(journey) - took(journey) / 100));
    }
  }
  const delayers = view.journey.delays.map((delay) => byNumber.get(delay.request)).filter(Boolean);
  show(canvas, rowCount * ROW_PX, [
    ...[...paths].map(([name, d]) => svg("path", {fill: fill(name), d})),
    svg("path", {class: "chosen delayer", d: delayers.map(outline).join("")}),
    svg("path", {class: "chosen", d: outline(view.journey)}),
  ]);
  canvas.describe = (x, y) => {
    const journey = journeyAt(x, y);
    return journey ? [`request ${journey.request}: ${duration(took(journey))}`] : [];
  };
}

// The nearest within a few pixels, since a request may be thinner than one.
function journeyAt(x, y) {
  const distance = (journey) => Math.hypot(
    x - clamp(x, toX(began(journey)), toX(ended(journey))),
    y - clamp(y, journey.row * ROW_PX, (journey.row + 1) * ROW_PX),
  );
  const nearest = journeys.reduce((best, journey) => distance(journey) < distance(best) ? journey : best);
  return distance(nearest) <= 4 ? nearest : null;
}

function describeRequest(journey) {
  const row = (seconds, ...cells) => html("tr", {}, ...cells.map((cell) => html("td", {}, ...cell)), html("td", {class: "number"}, duration(seconds)));
  const swatch = (name) => svg("svg", {width: 14, height: 12}, svg("rect", {width: 14, height: 12, fill: fill(name)}));
  const who = ({who, request}) => byNumber.has(request) ? html("button", {class: "link", "data-request": request}, who) : who;
  const facts = [
    journey.failure && `failed: ${journey.failure}`,
    journey.class_name && `class ${journey.class_name}`,
    `${journey.prompt_tokens === null ? "" : `${figure(journey.prompt_tokens)} tokens in, `}${figure(journey.tokens)} out`,
    journey.ttft_s !== null && `first token after ${duration(journey.ttft_s)}`,
    journey.longest_gap_s && `longest gap ${duration(journey.longest_gap_s)}`,
  ];
  const budget = journey.budget.length
    ? journey.budget.map(([phase, state, seconds]) => row(seconds, [swatch(`${phase}: ${state}`)], [`${phase}: ${state}`]))
    : journey.parts.map(([name, start, end]) => row(end - start, [swatch(name)], [name]));
  const delays = journey.delays.map((delay) => row(delay.seconds, [delay.why, html("div", {class: "quiet"}, who(delay))]));
  $("#request").replaceChildren(
    html("h3", {}, `Request ${journey.request} took ${duration(took(journey))}`),
    html("p", {class: "quiet"}, facts.filter(Boolean).join("; ")),
    html("table", {class: "own"}, ...budget),
    ...journey.budget.length ? [html("h3", {}, "Who delayed it"), delays.length ? html("table", {class: "delays"}, ...delays) : html("p", {}, "Nobody that was seen.")] : [],
  );
}
