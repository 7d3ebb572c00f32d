// The page's state, which is a step and one of its kernels, and all that changes it.

const state = { step: null, kernel: null, listed: [], tab: "code" };
// Up to so many ops, the graph starts with the whole step, and with its movement ops.
const [SMALL_GRAPH, TINY_GRAPH] = [500, 20];

function complete(step) {
  step.seconds = sum(step.kernels.map((kernel) => kernel.seconds));
  for (const [number, kernel] of step.kernels.entries()) {
    Object.assign(kernel, { number, feeds: [] });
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
  replace("totals", figures([
    [timeText(step.seconds), "per run"],
    [rateText(sum(step.kernels.map((k) => k.flops)), step.seconds), "GFLOP/s"],
    [String(step.kernels.length), "kernels"],
    [ops.toLocaleString("en"), "ops"],
    [bytesText(step.temporaries), "temporaries"],
    [step.numerics, `opt ${step.opt}, ${count(step.threads, "thread")}`],
  ]));
  showNotice([
    step.fault && `This step failed a check: ${step.fault}`,
    ...Object.entries(step.swapped).map(([kind, name]) => `The ${kind} is ${name}.`),
    report.omitted && `Left out: ${count(report.omitted, "step")} that took less time.`,
  ]);
  drawStrip(step);
  state.listed = drawList(step);
  drawRoofline(step);
  drawRewrites(step);
  showTab(step, state.tab);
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
  const [list, row] = [byId("list"), document.querySelector(".row.selected")];
  const offset = row ? row.offsetTop - list.scrollTop : 0;
  if (offset < 0 || offset > list.clientHeight - ROW) {
    list.scrollTop = row.offsetTop - (list.clientHeight - ROW) / 2;
  }
}

// Draws an SVG element over the others of its kind.
function raise(element) {
  [...element.parentNode.querySelectorAll(element.tagName)].at(-1).after(element);
}

function onClick({ target }) {
  const value = target.closest("[data-reveal]")?.dataset.reveal;
  const kernel = state.step.kernels[target.closest("[data-kernel]")?.dataset.kernel];
  if (value !== undefined) {
    revealInGraph(state.kernel, Number(value));
    for (const box of document.querySelectorAll(".box.selected")) {
      box.classList.toggle("found", box.dataset.box === value);
    }
  } else if (kernel && kernel !== state.kernel) {
    byId("tip").hidden = true;
    select(kernel, !target.closest("#graph"));
  }
}

function onKey(event) {
  const move = { ArrowRight: 1, ArrowLeft: -1, j: 1, k: -1 }[event.key];
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("#filter, select, pre")) return;
  const next = state.listed[state.listed.indexOf(state.kernel) + move];
  event.preventDefault();
  if (next) select(next);
}

function showTip({ target, clientX, clientY, buttons }) {
  const [tip, owner] = [byId("tip"), target.closest("[data-tip], [data-kernel]:not(.frame)")];
  const kernel = state.step.kernels[owner?.dataset.kernel];
  const time = kernel && `${timeText(kernel.seconds)}, ${shareText(state.step, kernel.seconds)}`;
  const text = owner?.dataset.tip ?? (kernel && `${titleOf(kernel)}  ${time}\n${kernel.ops}`);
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
    const cost = `${count(step.runs, "run")} of ${count(step.kernels.length, "kernel")}`;
    return html("option", {}, `${step.place} · ${cost} · ${shorten(step.line, 60)}`);
  }));
  byId("steps").onchange = () => showStep(report.steps[byId("steps").selectedIndex]);
  byId("filter").oninput = byId("order").onchange = () => {
    state.listed = drawList(state.step);
    markSelection();
    byId("list").scrollTop = 0;
  };
  byId("scope").onchange = byId("movement").onchange = redrawGraph;
  for (const tab of document.querySelectorAll("[role=tab]")) {
    tab.onclick = () => showTab(state.step, (state.tab = tab.getAttribute("aria-controls")));
  }
  for (const button of document.querySelectorAll(".enlarge")) {
    button.onclick = () => {
      const enlarged = button.closest(".panel").classList.toggle("enlarged");
      button.textContent = enlarged ? "Restore" : "Enlarge";
      redrawGraph();
    };
  }
  listenToGraph();
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  document.addEventListener("mousemove", showTip);
  addEventListener("hashchange", followAddress);
  followAddress();
}

start();
