// The roofline: each kernel's speed against the work that it does for each byte, on log scales.

function drawRoofline(step) {
  const points = step.kernels.filter((kernel) => kernel.flops && kernel.bytes && kernel.seconds);
  byId("roofline-hint").textContent = "";
  if (!points.length) {
    return replace("roofline", html("p", {}, "No timed kernel has a count of FLOP."));
  }
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const speed = (kernel) => kernel.flops / kernel.seconds / 1e9;
  const fastest = largest(points.map(speed));
  const widest = largest(step.kernels.map((kernel) => kernel.bytes / kernel.seconds));
  const peak = Math.max((step.roofs?.flops ?? 0) / 1e9, fastest);
  const bandwidth = (step.roofs?.bytes ?? widest) / 1e9;
  const ridge = peak / bandwidth;

  const [width, height, left, right, top, bottom] = [380, 190, 40, 370, 6, 160];
  const x = logScale([...points.map(intensity), ridge / 8, ridge * 8], left, right);
  const y = logScale([...points.map(speed), peak, bandwidth * x.least], bottom, top);
  const grid = [
    ...x.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)},${top}V${bottom}` }),
      svg("text", { x: x(tick), y: bottom + 12, class: "middle" }, rounded(tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left},${y(tick)}H${right}` }),
      svg("text", { x: left - 4, y: y(tick) + 3, class: "end" }, rounded(tick)),
    ]),
  ];
  const [x0, y0, x1, y1] = [left, y(bandwidth * x.least), x(ridge), y(peak)];
  const measured = step.roofs?.flops / 1e9 >= fastest;
  const legend = [
    `${rounded(peak)} GFLOP/s: ${measured ? "a large matmul" : "best in this step"}`,
    `${rounded(bandwidth)} GB/s: ${step.roofs ? "a 128 MiB stream" : "best in this step"}`,
  ];
  const radius = (kernel) => 2.5 + 9 * Math.sqrt(kernel.seconds / step.seconds);
  const dots = points.sort((a, b) => b.seconds - a.seconds).map((k) =>
    svg("circle", { cx: x(intensity(k)), cy: y(speed(k)), r: radius(k), ...standsFor(k) }));
  replace("roofline", svg("svg", { viewBox: `0 0 ${width} ${height}` },
    grid,
    svg("path", { class: "roof", d: `M${x0},${y0}L${x1},${y1}H${right}` }),
    legend.map((text, k) =>
      svg("text", { x: right, y: bottom - 20 + 13 * k, class: "end strong" }, text)),
    svg("text", { x: (left + right) / 2, y: height - 5, class: "middle" }, "FLOP per byte"),
    svg("text", { x: -bottom / 2, y: 12, transform: "rotate(-90)", class: "middle" }, "GFLOP/s"),
    dots));
  byId("roofline-hint").textContent = "roofs are the best seen on this machine";
  byId("roofline-hint").dataset.tip =
    "The roofs are speeds that were reached, not the hardware's limits.\n" +
    "A kernel whose data is in cache can lie above the slope.\n" +
    "Kernels with no count of FLOP are left out.";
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
