// The graph: a frame for each kernel, around the ops that it computes. It shows either the whole
// step, or one kernel between the values that it reads and the kernels that read it.

const BOX_HEIGHT = 32;
const CHARACTER = 6.7; // pixels, in the boxes' monospace font
const PADDING = 12;
const HEADING = 20;
const CROWD = 30; // kernels; among more, only the selected one has its long edges drawn
const view = { drawing: null, zoom: 1, width: 0, height: 0, frames: [] };

const textWidth = (...lines) => largest(lines.map((line) => line.length)) * CHARACTER + 16;
const marksOf = (kernel) => (kernel.uncut ? { "--hue": hueOf(kernel) } : standsFor(kernel));

function makeBox(kernel, label, type, extra = {}) {
  label = shorten(label, 34);
  const width = textWidth(label, type);
  return { kernel, label, type, width, height: BOX_HEIGHT, parents: [], inputs: [], ...extra };
}

// The boxes of one kernel, with a stub for each value that it reads from another. `known[k][j]`
// holds the boxes that stand for op j of kernel k, if that kernel is drawn; this one's are added.
function boxesOf(kernels, kernel, known) {
  const boxes = [];
  const stubs = new Map();
  const own = (known[kernel.number] = []);
  const stubFor = (k, j) => {
    if (!stubs.has(`${k} ${j}`)) {
      const { label, type } = kernels[k].boxes[j];
      const text = `from ${k}: ${label.replace(/ ?\(.*/, "")}`;
      const extra = { stub: true, inputs: known[k]?.[j] ?? [] };
      stubs.set(`${k} ${j}`, makeBox(kernels[k], text, type, extra));
    }
    return stubs.get(`${k} ${j}`);
  };
  for (const [index, op] of kernel.boxes.entries()) {
    const operands = op.src.flatMap(([k, j]) => (k === kernel.number ? own[j] : stubFor(k, j)));
    const inputs = [...new Set(operands)];
    if (op.kind === "movement" && !op.why && inputs.length && !byId("movement").checked) {
      own[index] = inputs;
      continue;
    }
    const label = op.name ? `${op.name} = ${op.label}` : op.label;
    const line = state.step.origins[op.origin]?.lines[0]?.[1];
    const type = [op.type, line && `line ${line}`].filter(Boolean).join(" · ");
    boxes.push(makeBox(kernel, label, type, { op, index, inputs }));
    own[index] = [boxes.at(-1)];
  }
  return [...stubs.values(), ...boxes];
}

function makeFrame(kernel, boxes) {
  const inside = new Set(boxes);
  for (const box of boxes) box.parents = box.inputs.filter((input) => inside.has(input));
  const size = layOut(boxes, 12, 14);
  const title = kernel.uncut ? "the program" : shorten(titleOf(kernel), 40);
  const width = Math.max(size.width + 2 * PADDING, textWidth(title) + PADDING);
  const height = size.height + HEADING + 2 * PADDING;
  const frame = { kernel, title, boxes, width, height, inset: (width - size.width) / 2 };
  for (const box of boxes) box.frame = frame;
  return frame;
}

function wholeStep(kernels) {
  const known = [];
  const frames = kernels.map((kernel) => makeFrame(kernel, boxesOf(kernels, kernel, known)));
  for (const frame of frames) frame.parents = frame.kernel.needs.map((k) => frames[k]);
  return { frames, size: layOut(frames, 24, 30) };
}

function oneKernel(kernels, kernel) {
  const known = [];
  const boxes = boxesOf(kernels, kernel, known);
  const readers = kernel.feeds.map((k) => {
    const read = kernels[k].boxes.flatMap((op) => op.src).filter(([j]) => j === kernel.number);
    const inputs = [...new Set(read.flatMap(([j, index]) => known[j][index]))];
    return makeBox(kernels[k], "read by", titleOf(kernels[k]), { stub: true, inputs });
  });
  const linked = readers.filter((reader) => reader.inputs.length);
  const frame = makeFrame(kernel, [...boxes, ...linked]);
  frame.parents = [];
  return { frames: [frame], size: layOut([frame], 0, 0) };
}

// An edge that skips rows bows out, so that it is not lost behind the boxes in between.
function drawEdge(from, to) {
  const [x0, y0, x1, y1] = [from.x, from.y + from.height, to.x, to.y];
  const inside = from.frame === to.frame;
  const skips = inside && y1 - y0 > BOX_HEIGHT && Math.abs(x1 - x0) < from.width;
  const side = x0 < from.frame.x ? -1 : 1;
  const bow = skips ? side * Math.min(from.width / 2 + 30 + (y1 - y0) / 10, 150) : 0;
  const bend = Math.min((y1 - y0) / 2, skips ? 14 : 120);
  const d = `M${x0},${y0}C${x0 + bow},${y0 + bend} ${x1 + bow},${y1 - bend} ${x1},${y1}`;
  const crosses = !inside || to.stub;
  const far = !inside && y1 - y0 > 900;
  return svg("path", {
    d,
    class: `edge${crosses ? " cut" : ""}${far ? " far" : ""}`,
    "--hue": hueOf(from.kernel),
    "data-from": crosses ? from.kernel.number : undefined,
    "data-to": crosses ? (inside ? to : to.frame).kernel.number : undefined,
  });
}

function tipOf({ label, type, origin, why }) {
  const made = origin !== null && originText(state.step, state.step.origins[origin]);
  return [`${label}  ${type}`, made, why && `Stored, because ${why}.`].filter(Boolean).join("\n");
}

function drawBox(box) {
  const { op, width, height } = box;
  const attributes = {
    class: `box ${box.stub ? "stub" : op.kind}${op?.why ? " stored" : ""}`,
    transform: `translate(${box.x},${box.y})`,
    ...marksOf(box.kernel),
    "data-box": box.index,
    "data-tip": op && tipOf(op),
  };
  return svg("g", attributes,
    svg("rect", { x: -width / 2, width, height, rx: op?.kind === "memory" ? 1 : 7 }),
    svg("text", { y: 14 }, box.label),
    svg("text", { y: 26, class: "type" }, box.type));
}

function drawFrame({ kernel, title, x, y, width, height }) {
  const place = { class: "frame", transform: `translate(${x - width / 2},${y})` };
  return svg("g", { ...place, ...marksOf(kernel) },
    svg("rect", { width, height, rx: 10 }),
    svg("text", { x: PADDING, y: 18 }, title));
}

// From a distance, where no label can be read, a frame shows its kernel's number.
function drawNumber({ kernel, x, y, width, height }) {
  const place = { x: x - width / 2 + PADDING, y: y + height - PADDING };
  return svg("text", { class: "number", ...place, "--hue": hueOf(kernel) }, String(kernel.number));
}

function drawGraph(step, selected) {
  const uncut = step.uncut && { uncut: true, number: 0, listing: 0, needs: [], boxes: step.uncut };
  const whole = uncut || !selected || byId("scope").value === "step";
  const kernels = uncut ? [uncut] : step.kernels;
  const { frames, size } = whole ? wholeStep(kernels) : oneKernel(kernels, selected);
  const boxes = frames.flatMap((frame) => frame.boxes);
  for (const box of boxes) {
    box.x += box.frame.x - box.frame.width / 2 + box.frame.inset;
    box.y += box.frame.y + HEADING + PADDING;
  }
  Object.assign(view, { frames, width: size.width + 40, height: size.height + 24 });
  view.drawing = svg("svg", { viewBox: `-20 -12 ${view.width} ${view.height}` },
    frames.map(drawFrame),
    boxes.flatMap((box) => box.inputs.map((input) => drawEdge(input, box))),
    boxes.map(drawBox),
    uncut ? [] : frames.map(drawNumber));
  view.drawing.classList.toggle("crowded", frames.length > CROWD);
  replace("graph", view.drawing);
  byId("scope").disabled = Boolean(uncut);
  const whyUncut = step.kernels.length
    ? "The kernelizer's notes name no nodes, so the graph is drawn uncut."
    : "This is the graph as it was written, before the rewrites.";
  byId("graph-hint").textContent = uncut
    ? whyUncut
    : "Drag to pan. Solid boxes are stored; dashed ones are other kernels'." +
      (frames.length > CROWD ? " Long edges: selected kernel only." : "");
  setZoom(clamp(fittingZoom(), 0.75, 1.1));
  byId("graph").scrollTo((view.width * view.zoom - byId("graph").clientWidth) / 2, 0);
}

function fittingZoom() {
  const { offsetWidth, offsetHeight } = byId("graph");
  return Math.min((offsetWidth - 4) / view.width, (offsetHeight - 4) / view.height, 1.5);
}

// Zooms about a point of the panel, by default its centre.
function setZoom(zoom, x = byId("graph").clientWidth / 2, y = byId("graph").clientHeight / 2) {
  const panel = byId("graph");
  zoom = clamp(zoom, Math.min(fittingZoom(), 0.2), 3);
  const ratio = zoom / view.zoom;
  const [left, top] = [(panel.scrollLeft + x) * ratio - x, (panel.scrollTop + y) * ratio - y];
  view.zoom = zoom;
  fill(view.drawing, { width: view.width * zoom, height: view.height * zoom }, []);
  view.drawing.classList.toggle("distant", zoom < 0.35);
  panel.scrollTo(left, top);
}

// Scrolls so that a kernel's frame, or one of its boxes, is in the middle.
function revealInGraph(kernel, index) {
  const panel = byId("graph");
  const frame = view.frames.find((f) => f.kernel === kernel);
  const target = index === undefined ? frame : frame?.boxes.find((box) => box.index === index);
  if (!target) return;
  const spare = Math.max(panel.clientHeight - target.height * view.zoom, 24);
  const left = (target.x + 20) * view.zoom - panel.clientWidth / 2;
  panel.scrollTo(left, (target.y + 12) * view.zoom - spare / 2);
}

function listenToGraph() {
  const panel = byId("graph");
  byId("zoom-in").onclick = () => setZoom(view.zoom * 1.4);
  byId("zoom-out").onclick = () => setZoom(view.zoom / 1.4);
  byId("zoom-fit").onclick = () => setZoom(fittingZoom());
  panel.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = panel.getBoundingClientRect();
    const factor = Math.exp(-clamp(event.deltaY, -30, 30) / 120);
    setZoom(view.zoom * factor, event.clientX - left, event.clientY - top);
  }, { passive: false });

  let dragged = 0;
  panel.onmousedown = () => (dragged = 0);
  panel.onmousemove = (event) => {
    if (event.buttons !== 1) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    panel.scrollBy(-event.movementX, -event.movementY);
  };
  panel.onclick = (event) => dragged > 4 && event.stopPropagation();
}
