// The views that take kernels one by one: the strip, the list, and the facts on the selected one.

const ROW = 36; // pixels, as in page.css
const GUTTER = 46;

const shareText = (step, seconds) =>
  step.seconds ? `${((100 * seconds) / step.seconds).toFixed(1)}%` : "–";

const durationOf = ({ brief, seconds }) =>
  brief ? `< ${timeText(RESOLUTION * state.step.call)}` : timeText(seconds);

function drawStrip(step) {
  replace("strip", step.kernels.map((kernel) => {
    const share = step.seconds ? kernel.seconds / step.seconds : 1 / step.kernels.length;
    const label = share > 0.06 ? titleOf(kernel) : share > 0.017 ? String(kernel.number) : "";
    return html("div", { ...standsFor(kernel), "--share": `${100 * share}%` }, label);
  }));
  const marks = [0.25, 0.5, 0.75, 1].map((part) => timeText(part * step.seconds));
  const texts = step.brief ? ["too brief to time"] : step.seconds ? marks : ["not timed"];
  replace("ruler", texts.map((text) => html("span", {}, text)));
}

// A word is looked for in all that names a kernel. One such as `model.py:7` is a whole line.
function matchesFilter(kernel) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  return words.every((word) => kernel.words.includes(/:\d+$/.test(word) ? `${word} ` : word));
}

// The user's ops, if they are known, and otherwise the IR's.
function summaryOf(step, kernel) {
  const ops = originsOf(step, kernel).map((origin) => origin.op);
  const all = kernel.matmul ? ["matmul", ...ops] : ops;
  return ops.length ? [...new Set(all)].join(", ") : kernel.ops;
}

function wordsOf(step, kernel) {
  const places = originsOf(step, kernel).flatMap(({ lines }) => lines);
  const words = [titleOf(kernel), kernel.ops, summaryOf(step, kernel), ...phasesOf(step, kernel)];
  return [...words, ...places.map((place) => placeText(step, place)), ""].join(" ").toLowerCase();
}

// Returns the kernels that are listed, in the list's order.
function drawList(step) {
  const listed = step.kernels.filter(matchesFilter);
  if (byId("order").value === "time") listed.sort((a, b) => b.seconds - a.seconds);
  const slowest = largest(step.kernels.map((kernel) => kernel.seconds)) || 1;
  const rows = listed.map((kernel) =>
    html("button", { class: "row", ...standsFor(kernel), "data-tip": "" },
      html("span", {},
        html("span", { class: "name" }, titleOf(kernel)), phasesOf(step, kernel).map(phaseTag)),
      html("span", { class: "time" }, durationOf(kernel)),
      html("span", { class: "ops" }, summaryOf(step, kernel)),
      html("span", { class: "meter", "--share": `${(100 * kernel.seconds) / slowest}%` })));
  const none = "No kernel matches.";
  replace("list", rows.length ? [drawArcs(step, listed), ...rows] : html("p", {}, none));
  for (const segment of byId("strip").children) {
    segment.classList.toggle("faded", !matchesFilter(step.kernels[segment.dataset.kernel]));
  }
  return listed;
}

// Beside the list, an arc from each kernel to those that read what it wrote.
function drawArcs(step, listed) {
  const y = new Map(listed.map((kernel, row) => [kernel.number, (row + 0.5) * ROW]));
  const x = GUTTER - 8;
  const arcs = listed.flatMap((kernel) => kernel.needs.filter((k) => y.has(k)).map((k) => {
    const [from, to] = [y.get(k), y.get(kernel.number)].sort((a, b) => a - b);
    const out = x - Math.min(4 + 5 * Math.log2(1 + (to - from) / ROW), x - 2);
    const d = `M${x},${from}Q${out},${from} ${out},${from + 16}V${to - 16}Q${out},${to} ${x},${to}`;
    const ends = { "data-from": k, "data-to": kernel.number };
    return svg("path", { d, class: "arc", ...ends, "--hue": hueOf(step.kernels[k]) });
  }));
  const dots = listed.map((k) =>
    svg("circle", { cx: x, cy: y.get(k.number), r: 5, "--hue": hueOf(k) }));
  return svg("svg", { width: GUTTER, height: listed.length * ROW }, arcs, dots);
}

function drawDetail(step, kernel) {
  replace("detail-head", kernel && html("h2", {}, "Kernel"), kernel && chip(kernel));
  if (!kernel) return replace("detail");
  const twins = step.kernels.filter((other) => other.listing === kernel.listing);
  const together = shareText(step, sum(twins.map((twin) => twin.seconds)));
  const work = kernel.flops ? flopsText(kernel.flops) : "Works";
  const links = (title, numbers) => numbers.length > 0 &&
    html("div", { class: "links" },
      html("h3", {}, title), numbers.map((k) => chip(step.kernels[k], String(k))));
  replace("detail",
    html("dl", {}, figures([
      [durationOf(kernel), "time"],
      [shareText(step, kernel.seconds), "of the step"],
      [rateText(kernel.flops, !kernel.brief && kernel.seconds), "GFLOP/s"],
      [rateText(kernel.bytes, !kernel.brief && kernel.seconds), "GB/s"],
    ])),
    html("p", { id: "limit" }, limitOf(step, kernel)),
    drawOrigins(step, kernel),
    kernel.schedules.length > 0 && html("h3", {}, "Schedule"),
    kernel.schedules.map((text) => html("p", { class: "schedule" }, text)),
    html("h3", {}, "Why it is cut here"),
    reasonsOf(step, kernel),
    links("Reads from", kernel.needs),
    links("Read by", kernel.feeds),
    twins.length > 1 && links(`Same code, ${together} in all`, twins.map((twin) => twin.number)),
    html("h3", {}, `${work} on ${bytesText(kernel.bytes)}`),
    html("p", { class: "reason" }, kernel.ops),
    html("table", {}, kernel.params.map((cells, k) => tableRow([`b${k}`, ...cells]))));
  byId("detail").scrollTop = 0;
}

// The values that a kernel stores, under each reason. Those that other kernels read come first.
function reasonsOf(step, kernel) {
  const reads = (k, index) =>
    step.kernels[k].boxes.some((op) => op.src.some(([j, i]) => j === kernel.number && i === index));
  const stored = kernel.boxes
    .map((op, index) => op.why && { op, index, to: kernel.feeds.filter((k) => reads(k, index)) })
    .filter(Boolean)
    .sort((a, b) => Math.sign(b.to.length) - Math.sign(a.to.length));
  const byReason = new Map(stored.map(({ op }) => [op.why, []]));
  for (const { op, index, to } of stored) {
    const text = `${op.name ?? op.label} ${op.type}${to.length ? ` → ${to.join(", ")}` : ""}`;
    const attributes = { class: "value", "--hue": hueOf(kernel), "data-reveal": index };
    byReason.get(op.why).push(html("button", attributes, shorten(text, 60)));
  }
  if (!byReason.size) {
    const text = kernel.boxes.length
      ? "It ends in the program's own store, check or loop."
      : "The kernelizer gave no reason.";
    return html("p", { class: "reason" }, text);
  }
  return [...byReason].map(([why, values]) =>
    html("p", { class: "reason" }, html("span", {}, `Stored, because ${why}:`), values));
}
