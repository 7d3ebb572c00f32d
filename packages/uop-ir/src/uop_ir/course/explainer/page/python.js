// The user's own program: each line with its share of the time, and the lines behind a kernel.

const PHASES = ["forward", "backward", "update"];

const placeText = (step, [file, line]) => `${step.files[file].name}:${line}`;
const phaseTag = (phase) => html("span", { class: `phase ${phase}` }, phase);
const originsOf = (step, kernel) => kernel.made.map(([number]) => step.origins[number]);
const phasesOf = (step, kernel) =>
  PHASES.filter((phase) => originsOf(step, kernel).some((origin) => origin.phase === phase));

function originText(step, { op, phase, lines }) {
  const places = lines.map((place) => placeText(step, place)).join(", called from ");
  return `${op}, ${phase}${places && `: ${places}`}`;
}

// For each line that is named: its own seconds by phase, and those of the lines that it calls.
function timesByLine(step) {
  const times = new Map();
  for (const kernel of step.kernels) {
    for (const [number, share] of kernel.made) {
      const { phase, lines } = step.origins[number];
      for (const [depth, place] of [...new Set(lines.map(String))].entries()) {
        if (!times.has(place)) times.set(place, { forward: 0, backward: 0, update: 0, calls: 0 });
        times.get(place)[depth ? "calls" : phase] += share * kernel.seconds;
      }
    }
  }
  return times;
}

function drawPython(step) {
  const times = timesByLine(step);
  const rows = step.files.flatMap(({ name, lines }, file) => [
    html("h3", {}, name),
    ...lines.flatMap(([line, text], k) => [
      k > 0 && line > lines[k - 1][0] + 1 && html("div", { class: "line muted" }, "⋯"),
      drawLine(step, [file, line], text, times.get(String([file, line]))),
    ]),
  ]);
  const none = "No line is known. Lines are noted for the ops that are written inside the block.";
  replace("python", rows.length ? html("div", {}, rows) : html("p", {}, none));
  replace("python-key", step.files.length > 0 && PHASES.map(phaseTag));
}

function drawLine(step, place, text, time) {
  const code = [html("span", { class: "at" }, String(place[1])), html("code", {}, text)];
  if (!time) return html("div", { class: "line" }, html("span"), html("span"), code);
  const own = sum(PHASES.map((phase) => time[phase]));
  const parts = [...PHASES, "calls"].filter((part) => time[part]);
  const words = (part) => (part === "calls" ? "in the lines that it calls" : part);
  const tip = parts.map((part) => `${timeText(time[part])} ${words(part)}`).join("\n");
  const bars = parts.map((part) =>
    html("i", { class: part, "--share": `${(100 * time[part]) / step.seconds}%` }));
  return html("button", { class: "line", "data-place": placeText(step, place), "data-tip": tip },
    html("b", {}, own ? shareText(step, own) : ""), html("span", { class: "bars" }, bars), code);
}

function markLines(step, kernel) {
  const places = (kernel ? originsOf(step, kernel) : []).flatMap(({ lines }) => lines.slice(0, 1));
  const texts = places.map((place) => placeText(step, place));
  const rows = [...byId("python").querySelectorAll("[data-place]")];
  for (const row of rows) row.classList.toggle("selected", texts.includes(row.dataset.place));
  keepInView(byId("python"), rows.find((row) => row.dataset.place === texts[0]));
}

// The ops that a kernel holds, with the line of each and its part of the kernel's work.
function drawOrigins(step, kernel) {
  return kernel.made.length > 0 && [
    html("h3", {}, "Made by"),
    html("table", { id: "made" }, kernel.made.map(([number, share]) => {
      const { op, phase, lines } = step.origins[number];
      const percent = share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
      const row = tableRow([percent, phaseTag(phase), op, lines[0] && placeText(step, lines[0])]);
      return fill(row, { "data-tip": originText(step, step.origins[number]) }, []);
    })),
  ];
}
