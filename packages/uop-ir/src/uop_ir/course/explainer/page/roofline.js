// The roofline: each kernel's speed against the work that it does for each byte, on log scales.

const FAR_BELOW = 0.25; // of its roof, a kernel is held back by something else

const intensity = (kernel) => kernel.flops / kernel.bytes;
const speed = (kernel) => kernel.flops / kernel.seconds / 1e9;
const isPlotted = (kernel) => kernel.flops && kernel.bytes && kernel.seconds && !kernel.brief;

// In GFLOP/s and GB/s. They meet at the ridge, in FLOP per byte.
function roofsOf(step) {
  const fastest = largest(step.kernels.filter(isPlotted).map(speed));
  const widest = largest(step.kernels.filter(isPlotted).map((k) => k.bytes / k.seconds));
  const peak = Math.max((step.roofs?.flops ?? 0) / 1e9, fastest);
  const bandwidth = (step.roofs?.bytes ?? widest) / 1e9;
  return { peak, bandwidth, ridge: peak / bandwidth, measured: peak > fastest };
}

// In words, which roof is over a kernel, and how near the kernel comes to it.
function limitOf(step, kernel) {
  if (!kernel.seconds || !kernel.bytes) return "";
  if (kernel.brief) return "It is too brief to time. Neither memory nor arithmetic matters to it.";
  if (!kernel.flops) return "No FLOP are counted in it: it moves data, or works on integers.";
  const { peak, bandwidth, ridge } = roofsOf(step);
  const computes = intensity(kernel) >= ridge;
  const reached = speed(kernel) / (computes ? peak : bandwidth * intensity(kernel));
  const why = `it does ${rounded(intensity(kernel))} FLOP per byte, ` +
    `${computes ? "above" : "below"} the ${rounded(ridge)} at which the roofs meet.`;
  const percent = reached < 0.01 ? "under 1%" : `${Math.round(100 * reached)}%`;
  if (reached < FAR_BELOW) {
    return [html("b", {}, "Neither roof holds it yet. "),
      `${computes ? "Arithmetic" : "Memory"} would: ${why} But it reaches ${percent} of that ` +
      "roof, as short loops, scattered reads and costly ops such as exp do."];
  }
  const nearness =
    speed(kernel) === peak ? "Nothing that was timed is faster."
    : reached > 1.05 ? "It beats that roof, as data in cache can."
    : `It reaches ${percent} of its roof.`;
  return [html("b", {}, `${computes ? "Arithmetic" : "Memory"} limits it: `), `${why} ${nearness}`];
}

function drawRoofline(step) {
  const points = step.kernels.filter(isPlotted);
  replace("roofline-hint", points.length > 0 && roofsHint(step));
  const { clientWidth: width, clientHeight: height } = replace("roofline");
  if (!width) return; // another panel is enlarged
  if (!points.length) {
    return replace("roofline", html("p", {}, "No kernel that is long enough to time counts any FLOP."));
  }
  const { peak, bandwidth, ridge } = roofsOf(step);
  const [left, right, top, bottom] = [58, width - 10, 24, height - 38];
  const x = logScale([...points.map(intensity), ridge / 30, ridge * 10], left, right);
  const y = logScale([...points.map(speed), peak, bandwidth * x.least], bottom, top);
  const grid = [
    ...x.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)},${top}V${bottom}` }),
      svg("text", { x: x(tick), y: bottom + 15, class: "middle" }, rounded(tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left},${y(tick)}H${right}` }),
      svg("text", { x: left - 4, y: y(tick) + 4, class: "end" }, rounded(tick)),
    ]),
  ];
  const [x0, y0, x1, y1] = [left, y(bandwidth * x.least), x(ridge), y(peak)];
  const slope = `translate(${x0},${y0}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`;
  const radius = (kernel) => 3.5 + 9 * Math.sqrt(kernel.seconds / step.seconds);
  const dots = points.sort((a, b) => b.seconds - a.seconds).map((k) =>
    svg("circle", { cx: x(intensity(k)), cy: y(speed(k)), r: radius(k), ...standsFor(k) }));
  replace("roofline", svg("svg", { width, height },
    grid,
    svg("path", { class: "roof", d: `M${x0},${y0}L${x1},${y1}H${right}` }),
    svg("text", { x: (left + right) / 2, y: height - 6, class: "middle" }, "FLOP per byte"),
    svg("text", { x: -bottom / 2, y: 16, transform: "rotate(-90)", class: "middle" }, "GFLOP/s"),
    dots,
    svg("text", { x: 10, y: -7, transform: slope, class: "strong" },
      `memory: ${rounded(bandwidth)} GB/s`),
    svg("text", { x: right, y: y1 - 14, class: "end strong" },
      `arithmetic: ${rounded(peak)} GFLOP/s`)));
}

function roofsHint(step) {
  const best = "this step's best kernel";
  return "Roofs are speeds that were reached here: arithmetic by " +
    `${roofsOf(step).measured ? "a large matmul" : best}, ` +
    `and memory by ${step.roofs ? "a 128 MiB stream" : best}.`;
}

// A function from values to pixels, over a range a little wider than `values`.
function logScale(values, start, end) {
  const logs = values.map(Math.log10);
  const low = -largest(logs.map((log) => -log), -Infinity) - 0.15;
  const high = largest(logs, -Infinity) + 0.15;
  const scale = (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start);
  const ticks = [];
  for (let power = Math.ceil(low); power <= high; power++) ticks.push(10 ** power);
  return Object.assign(scale, { least: 10 ** low, ticks });
}
