// Charts as SVG nodes. Text from the loop only ever becomes a text node.

const MARGIN = { left: 52, right: 14, top: 26, bottom: 24 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

const tip = (text) => shape("title", {}, text);

export function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return value.toExponential(2);
  const notation = size >= 1e6 ? "compact" : "standard";
  const digits = size >= 1000 && size < 1e6 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", { notation, ...digits });
}

export function clock(micros, span = 0) {
  const date = new Date(micros / 1000);
  const day = span > 86400e6 || Date.now() - date > 86400e3 ? { month: "short", day: "numeric" } : {};
  const seconds = span < 1800e6 ? { second: "2-digit" } : {};
  return date.toLocaleString("en", { ...day, hour: "2-digit", minute: "2-digit", ...seconds, hourCycle: "h23" });
}

function ticks(low, high) {
  const room = high - low || Math.abs(high) || 1;
  const unit = 10 ** Math.floor(Math.log10(room / 4));
  const step = unit * [1, 2, 5, 10].find((factor) => room / (unit * factor) <= 5);
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  return Array.from({ length: count + 1 }, (_, place) => (first + place) * step);
}

function frame(width, height, xs, ys, label, name) {
  const levels = ticks(Math.min(...ys), Math.max(...ys));
  const [start, end] = [Math.min(...xs), Math.max(...xs)];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (value) => MARGIN.left + ((value - start) / (end - start || 1)) * (right - MARGIN.left);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
  const svg = shape("svg", { width, height, role: "img", "aria-label": name });
  const exact = new Set(levels.map(number)).size < levels.length;
  for (const level of levels) {
    const text = exact ? String(+level.toPrecision(7)) : number(level);
    svg.append(
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" }, text),
    );
  }
  const count = end > start ? Math.max(1, Math.min(Math.floor(width / 150), end - start)) : 0;
  for (let place = 0; place <= count; place++) {
    const value = Math.round(start + ((end - start) * place) / (count || 1));
    const anchor = place === 0 ? "start" : place === count ? "end" : "middle";
    svg.append(shape("text", { x: x(value), y: height - 6, "text-anchor": anchor }, label(value, end - start)));
  }
  return { svg, x, y, start, right, bottom };
}

export function returnsChart(width, points, changes, now) {
  const times = [...points.map((point) => point.time), now];
  const means = points.map((point) => point.mean);
  const { svg, x, y, start, right, bottom } = frame(width, 350, times, means, clock, "Mean return over time");
  const live = points.filter((point) => !point.candidate);
  const firsts = live.filter((point, place) => point.version >= 0 && point.version !== live[place - 1]?.version);
  firsts.forEach((point, place) => {
    const left = x(point.time);
    const room = (firsts[place + 1] ? x(firsts[place + 1].time) : right) - left;
    if (room < 44) return;
    if (place % 2) svg.append(shape("rect", { class: "band", x: left, y: MARGIN.top, width: room, height: bottom - MARGIN.top }));
    svg.append(shape("text", { class: "version", x: left + 8, y: 17 }, point.version ? `v${point.version}` : "rule"));
  });
  for (const change of changes) {
    const good = change.kind === "promoted";
    const marked = good ? change.by !== "immediate" : ["rolled_back", "forgot"].includes(change.kind);
    if (!marked || change.created_at < start) continue;
    const at = x(Math.min(change.created_at, now));
    const corners = good ? `${at - 5},17 ${at + 5},17 ${at},8` : `${at - 5},8 ${at + 5},8 ${at},17`;
    const text = `Version ${change.version}: ${change.kind.replace("_", " ")} by ${change.by}. ${change.reason}`;
    const rule = shape("line", { class: "rule", x1: at, x2: at, y1: 20, y2: bottom });
    svg.append(shape("g", { class: `mark ${good ? "good" : "bad"}` }, tip(text), rule, shape("polygon", { points: corners })));
  }
  svg.append(shape("polyline", { class: "series", points: live.map((point) => `${x(point.time)},${y(point.mean)}`).join(" ") }));
  for (const point of points) {
    const who = point.version < 0 ? "Several versions" : `Version ${point.version}`;
    const text = `${who}: ${number(point.mean)} over ${number(point.count)} episodes, at ${clock(point.time)}`;
    const kind = point.candidate ? "candidate" : live.length < 30 ? "live" : "hover";
    svg.append(shape("circle", { class: kind, cx: x(point.time), cy: y(point.mean), r: kind === "hover" ? 4 : 2.6 }, tip(text)));
  }
  return svg;
}

export function intervalChart(width, low, high) {
  const reach = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const x = (value) => width / 2 + (value / reach) * (width / 2 - 4);
  return shape(
    "svg",
    { width, height: 46, role: "img", "aria-label": "The interval for the difference in return" },
    shape("line", { class: "grid", x1: 0, x2: width, y1: 18, y2: 18 }),
    shape("rect", { class: "candidate", x: x(low), y: 14, width: Math.max(2, x(high) - x(low)), height: 8, rx: 4 }),
    shape("line", { class: "zero", x1: x(0), x2: x(0), y1: 7, y2: 29 }),
    shape("text", { x: 0, y: 41 }, "worse"),
    shape("text", { x: x(0), y: 41, "text-anchor": "middle" }, "equal"),
    shape("text", { x: width, y: 41, "text-anchor": "end" }, "better"),
  );
}

export function episodeChart(width, steps, place) {
  let total = 0;
  const sums = steps.map((step) => (total += step.reward ?? 0));
  const label = (value) => `step ${steps[value].index}`;
  const { svg, x, y, bottom } = frame(width, 200, [0, steps.length - 1], [0, ...sums], label, "Return so far");
  svg.append(
    shape("text", { x: MARGIN.left, y: 14 }, "return so far"),
    shape("polyline", { class: "series", points: sums.map((sum, at) => `${x(at)},${y(sum)}`).join(" ") }),
    shape("line", { class: "zero rule", x1: x(place), x2: x(place), y1: MARGIN.top, y2: bottom }),
    shape("circle", { class: "live", cx: x(place), cy: y(sums[place]), r: 4.5 }),
  );
  return svg;
}
