// The page's state, which is a step and one of its kernels, and all that changes it.

const state = { step: null, kernel: null, listed: [], tab: "code" };
// Up to so many ops, the graph starts with the whole step, and with its movement ops.
const [SMALL_GRAPH, TINY_GRAPH] = [500, 20];
const RESOLUTION = 0.1; // of a call's cost: a kernel that takes less is lost in the noise

function complete(step) {
  step.seconds = sum(step.kernels.map((kernel) => kernel.seconds));
  step.brief = step.seconds > 0 && step.seconds < RESOLUTION * step.call;
  for (const [number, kernel] of step.kernels.entries()) {
    Object.assign(kernel, { number, feeds: [] });
    kernel.brief = kernel.seconds > 0 && kernel.seconds < RESOLUTION * step.call;
    kernel.words = wordsOf(step, kernel);
    for (const k of kernel.needs) step.kernels[k].feeds.push(number);
  }
}

const mostBy = (items, measure) =>
  items.reduce((best, item) => (measure(item) > measure(best) ? item : best), items[0]);

function showNotice(lines) {
  byId("notice").textContent = lines.filter(Boolean).join("\n");
  byId("notice").hidden = !byId("notice").textContent;
}

function showStep(step, kernel = mostBy(step.kernels, (k) => k.seconds)) {
  Object.assign(state, { step, kernel });
  byId("steps").selectedIndex = report.steps.indexOf(step);
  byId("filter").value = "";
  const ops = (step.uncut ?? step.kernels.flatMap((k) => k.boxes)).length;
  byId("scope").value = ops <= SMALL_GRAPH ? "step" : "kernel";
  byId("movement").checked = ops <= TINY_GRAPH;
  const idle = byId("main").classList.toggle("idle", !step.kernels.length);
  replace("totals", !idle && figures([
    [durationOf(step), "in kernels"],
    [timeText(step.call), "to call them"],
    [rateText(sum(step.kernels.map((k) => k.flops)), !step.brief && step.seconds), "GFLOP/s"],
    [String(step.kernels.length), "kernels"],
    [ops.toLocaleString("en"), "ops"],
    [bytesText(step.temporaries), "temporaries"],
    [step.numerics, `opt ${step.opt}, ${count(step.threads, "thread")}`],
  ]));
  showNotice([
    idle && "No work was left for a kernel. Here is what the simplifier makes of the program.",
    step.fault && `This step failed a check: ${step.fault}`,
    ...Object.entries(step.swapped).map(([kind, name]) => `The ${kind} is ${name}.`),
    report.omitted && `Left out: ${count(report.omitted, "step")} that took less time.`,
  ]);
  drawStrip(step);
  state.listed = drawList(step);
  drawPython(step);
  drawRoofline(step);
  drawRewrites(step);
  showTab(step, idle ? "rewrites" : state.tab);
  if (byId("scope").value === "step" || step.uncut) drawGraph(step, kernel);
  select(kernel);
}

function select(kernel, reveal = true) {
  const { step } = state;
  state.kernel = kernel;
  if (byId("scope").value === "kernel" && !step.uncut) drawGraph(step, kernel);
  else if (reveal) revealInGraph(kernel);
  drawDetail(step, kernel);
  drawCode(step, kernel);
  markSelection();
  history.replaceState(null, "", `#${report.steps.indexOf(step)}/${kernel?.number ?? ""}`);
}

function redrawGraph() {
  drawGraph(state.step, state.kernel);
  revealInGraph(state.kernel);
  markSelection();
}

function markSelection() {
  for (const old of document.querySelectorAll(".selected")) old.classList.remove("selected");
  if (!state.kernel) return;
  const selectors = ["kernel", "from", "to"].map((key) => `[data-${key}="${state.kernel.number}"]`);
  for (const element of document.querySelectorAll(selectors.join())) {
    element.classList.add("selected");
    if (element.matches("#roofline circle, .arc")) raise(element);
  }
  markLines(state.step, state.kernel);
  // The list is one stop for the Tab key, at the selected row.
  const [rows, chosen] = [document.querySelectorAll(".row"), selectedRow()];
  for (const row of rows) {
    row.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
    row.setAttribute("aria-current", row === chosen);
  }
  keepInView(byId("list"), chosen);
}

const selectedRow = () => document.querySelector(".row.selected");

function focusSelection() {
  document.activeElement.blur(); // the row may be filtered out, or its list hidden
  selectedRow()?.focus({ preventScroll: true });
}

function refilter() {
  state.listed = drawList(state.step);
  markSelection();
  byId("list").scrollTop = 0;
}

// A click on a line lists its kernels and selects the slowest. Another lists them all again.
function showKernelsOf(place) {
  byId("filter").value = byId("filter").value === place ? "" : place;
  refilter();
  if (byId("filter").value) select(mostBy(state.listed, (kernel) => kernel.seconds));
}

function enlarge(button) {
  const enlarged = button.closest(".panel").classList.toggle("enlarged");
  button.textContent = enlarged ? "Restore" : "Enlarge";
  drawRoofline(state.step);
  redrawGraph();
  button.scrollIntoView({ block: "center" });
}

// Draws an SVG element over the others of its kind.
function raise(element) {
  [...element.parentNode.querySelectorAll(element.tagName)].at(-1).after(element);
}

function onClick({ target }) {
  const value = target.closest("[data-reveal]")?.dataset.reveal;
  const kernel = state.step.kernels[target.closest("[data-kernel]")?.dataset.kernel];
  const place = target.closest("[data-place]")?.dataset.place;
  if (place) {
    showKernelsOf(place);
  } else if (value !== undefined) {
    byId("graph").scrollIntoView({ block: "nearest" });
    revealInGraph(state.kernel, Number(value));
    for (const box of document.querySelectorAll(".box.selected")) {
      box.classList.toggle("found", box.dataset.box === value);
    }
  } else if (kernel) {
    const inGraph = target.closest("#graph"); // which keeps the focus, so that the arrows pan it
    byId("tip").hidden = true;
    if (kernel !== state.kernel) select(kernel, !inGraph);
    if (!inGraph) focusSelection();
  }
}

// The arrows move the selection only from the list, or when nothing has the focus. Anywhere else
// they belong to the menu, the graph or the code that has it.
function onKey(event) {
  const { key, target } = event;
  if (event.altKey || event.ctrlKey || event.metaKey || target.matches("#filter, select")) return;
  const restore = document.querySelector(".enlarged .enlarge");
  if (key === "Escape" && restore) return enlarge(restore);
  const move = {
    j: 1,
    k: -1,
    ...(target.matches("body, .row") && { ArrowRight: 1, ArrowLeft: -1 }),
    ...(target.matches(".row") && { ArrowDown: 1, ArrowUp: -1 }),
  }[key];
  if (!move) return;
  event.preventDefault();
  const next = state.listed[state.listed.indexOf(state.kernel) + move];
  if (next) select(next);
  focusSelection();
}

function showTip({ target, clientX, clientY, buttons }) {
  const [tip, owner] = [byId("tip"), target.closest("[data-tip], [data-kernel]:not(.frame)")];
  const kernel = state.step.kernels[owner?.dataset.kernel];
  const time = kernel && `${durationOf(kernel)}, ${shareText(state.step, kernel.seconds)}`;
  const ops = kernel && summaryOf(state.step, kernel);
  const text = owner?.dataset.tip ?? (kernel && `${titleOf(kernel)}  ${time}\n${ops}`);
  tip.hidden = !text || buttons > 0;
  if (tip.hidden) return;
  tip.textContent = text;
  tip.style.left = `${clamp(clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(clientY + 18, innerHeight - tip.offsetHeight - 4)}px`;
}

// The address ends in #step/kernel, so a link can point at a kernel.
function followAddress() {
  const [, s, k] = location.hash.match(/^#(\d+)\/(\d*)$/) ?? [];
  const interest = (step) => (step.fault ? Infinity : step.runs * step.seconds);
  const step = report.steps[s] ?? mostBy(report.steps, interest);
  showStep(step, step.kernels[k]);
}

function start() {
  byId("steps").hidden = !report.steps.some((step) => step.place);
  if (!report.steps.length) {
    byId("main").hidden = true;
    return showNotice(["No compiled program ran. A tensor runs when it is realized or read."]);
  }
  report.steps.forEach(complete);
  replace("steps", report.steps.map((step) => {
    const cost = `${count(step.runs ?? 0, "run")} of ${count(step.kernels.length, "kernel")}`;
    return html("option", {}, `${step.place} · ${cost} · ${shorten(step.line, 60)}`);
  }));
  byId("steps").onchange = () => showStep(report.steps[byId("steps").selectedIndex]);
  byId("filter").oninput = byId("order").onchange = refilter;
  byId("scope").onchange = byId("movement").onchange = redrawGraph;
  for (const tab of document.querySelectorAll("[role=tab]")) {
    tab.onclick = () => showTab(state.step, (state.tab = tab.getAttribute("aria-controls")));
  }
  for (const button of document.querySelectorAll(".enlarge")) {
    button.onclick = () => enlarge(button);
  }
  listenToGraph();
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  document.addEventListener("mousemove", showTip);
  addEventListener("resize", () => {
    drawRoofline(state.step);
    markSelection();
  });
  addEventListener("hashchange", followAddress);
  followAddress();
}

start();
