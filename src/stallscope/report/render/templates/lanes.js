// Draws a lane for the seconds in view, and says what it holds at one of them.

const SPIKE_PX = 1.5;

// Each layer's mean over each column: a slice, or a pixel where slices are narrower.
function columns(stack) {
  const edges = stack.edges_s, first = rank(edges, view.from), end = rank(edges, view.until);
  const pixels = Math.floor(view.right - view.left);
  const inner = end - first <= pixels / 3
    ? edges.slice(first, end)
    : Array.from({length: pixels - 1}, (_, i) => toTime(view.left + i + 1));
  const times = [view.from, ...inner.filter((time) => time < view.until), view.until];
  const layers = Object.entries(stack.layers).map(([name, values]) => {
    const means = times.slice(1).map((until, i) => {
      let sum = 0;
      for (let j = Math.max(rank(edges, times[i]) - 1, 0); j < values.length && edges[j] < until; j++) {
        sum += values[j] * (Math.min(edges[j + 1], until) - Math.max(edges[j], times[i]));
      }
      return until > times[i] ? sum / (until - times[i]) : 0;
    });
    return {name, means};
  });
  return {xs: times.map(toX), layers, totals: inner.concat(0).map((_, i) => layers.reduce((sum, layer) => sum + (layer.means[i] ?? 0), 0))};
}

function stackShapes({xs, layers}, toY) {
  let below = xs.slice(1).map(() => 0);
  return layers.map(({name, means}) => {
    const above = below.map((value, i) => value + means[i]);
    const top = above.map((value, i) => `V${toY(value).toFixed(1)}H${xs[i + 1].toFixed(1)}`);
    const bottom = below.map((value, i) => `V${toY(value).toFixed(1)}H${xs[i].toFixed(1)}`).reverse();
    below = above;
    return svg("path", {fill: fill(name), d: `M${xs[0]} ${toY(0)}${top.join("")}${bottom.join("")}z`});
  });
}

// Of those that begin in one pixel, the longest. `share` is how much of that pixel they all fill.
function spikesInView(lane) {
  const longest = new Map(), filling = new Map();
  for (const {name, starts_s, lengths_ms, notes} of lane.spikes) {
    starts_s.forEach((start, i) => {
      const ms = lengths_ms[i], end = start + ms / 1000;
      if (end < view.from || start > view.until) return;
      const x = within(start), pixel = Math.floor(x);
      filling.set(pixel, (filling.get(pixel) ?? 0) + within(end) - x);
      if (ms > (longest.get(pixel)?.ms ?? -1)) longest.set(pixel, {name, ms, x, width: within(end) - x, note: notes[i] ?? ""});
    });
  }
  return [...longest].map(([pixel, spike]) => ({...spike, share: Math.min(filling.get(pixel), 1)}));
}

function spikeShapes(lane, spikes, toY) {
  // At full height, many short events would look like one long one.
  const crowded = spikes.length > (view.right - view.left) / 4;
  const outline = ({x, width, ms, share}) => {
    const height = lane.flat ? Math.max(toY(0) * (crowded ? share : 1), 3) : Math.max(toY(0) - toY(ms), 1);
    const wide = width > 4 ? width - 1 : Math.max(width, SPIKE_PX);
    return box(Math.min(x, view.right - wide), toY(0) - height, wide, height);
  };
  return lane.spikes.map(({name, state}) => svg("path", {fill: fill(state || name), d: spikes.filter((spike) => spike.name === name).map(outline).join("")}));
}

function curveInView({edges_s, values, sampled}) {
  if (sampled) return samplesInView(edges_s, values);
  const first = Math.max(rank(edges_s, view.from) - 1, 0);
  const shown = values.slice(first, rank(edges_s, view.until));
  return {values: shown, xs: edges_s.slice(first, first + shown.length + 1).map(within)};
}

// With the line's ends at the edges of the view, where it goes on to a reading outside.
function samplesInView(times, values) {
  const first = rank(times, view.from - 1e-9), end = rank(times, view.until);
  const between = (i, time) => i > 0 && i < times.length ? [[toX(time), values[i - 1] + (values[i] - values[i - 1]) * (time - times[i - 1]) / (times[i] - times[i - 1])]] : [];
  const dots = times.slice(first, end).map((time, i) => [toX(time), values[first + i]]);
  const line = [...between(first, view.from), ...dots, ...between(end, view.until)];
  return {dots, line, values: line.map(([, value]) => value)};
}

function curveShapes({values, xs, dots, line}, index, toY, overStack) {
  if (dots) {
    const point = ([x, value]) => `${x.toFixed(1)} ${toY(value).toFixed(1)}`;
    return [
      svg("path", {class: `link-line s${index}`, d: line.map((each, i) => `${i ? "L" : "M"}${point(each)}`).join("")}),
      svg("path", {class: `dots s${index}`, d: dots.map((each) => `M${point(each)}h0`).join("")}),
    ];
  }
  const d = values.map((value, i) => `${i ? "V" : `M${xs[0]} `}${toY(value).toFixed(1)}H${xs[i + 1].toFixed(1)}`).join("");
  return [...overStack ? ["halo"] : [], `line s${index}`].map((style) => svg("path", {class: style, d}));
}

function drawLane(canvas, lane) {
  const height = lane.flat ? 18 : lane.label ? 24 : lane.stack ? 76 : lane.spikes.length ? 52 : 40;
  const stack = lane.stack && columns(lane.stack), spikes = spikesInView(lane), curves = lane.curves.map(curveInView);
  const most = Math.max(0, ...stack?.totals ?? [], ...spikes.map((spike) => spike.ms), ...curves.flatMap((curve) => curve.values));
  const top = lane.top ?? (most || 1), toY = (value) => height - (height - 1) * Math.min(value / top, 1);
  show(canvas, height, [
    ...stack ? stackShapes(stack, toY) : [],
    ...spikeShapes(lane, spikes, toY),
    ...curves.flatMap((curve, index) => curveShapes(curve, index, toY, stack)),
    ...lane.label || lane.flat ? [rowLabel(lane.label, height / 2 + 4)] : [rowLabel(figure(top), 10), rowLabel("0", height)],
  ]);
  canvas.describe = (x) => describeLane(lane, stack, spikes, x);
}

// A sampled one is known only where it was read, so that is said.
function curveAt({name, edges_s, values, sampled}, time) {
  const next = rank(edges_s, time);
  if (!sampled) return [name, values[next - 1]];
  const nearest = next && !(edges_s[next] - time < time - edges_s[next - 1]) ? next - 1 : next;
  return [`${name}, as read at ${edges_s[nearest].toFixed(2)} s`, values[nearest]];
}

function describeLane(lane, stack, spikes, x) {
  const amounts = [
    ...stack?.layers.map(({name, means}) => [name, means[rank(stack.xs, x) - 1] || undefined]) ?? [],
    ...lane.curves.map((curve) => curveAt(curve, toTime(x))),
  ];
  const near = spikes.filter((spike) => spike.x - 2 <= x && x <= spike.x + spike.width + 2).sort((a, b) => b.ms - a.ms);
  return [
    lane.label,
    ...amounts.filter(([, value]) => value !== undefined).map(([name, value]) => `${name}: ${figure(value)} ${lane.unit}`),
    ...near.slice(0, 1).flatMap(({name, ms, note}) => [`${name}: ${duration(ms / 1000)}`, note]),
  ];
}
