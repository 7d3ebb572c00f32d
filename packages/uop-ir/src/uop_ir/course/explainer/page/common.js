// What every view uses: the report, element builders and number formats.
// Whatever stands for a kernel has `data-kernel`; main.js handles its clicks and its selection.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);

// A child that is a string becomes a text node, so no text is ever read as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(id, ...children) {
  byId(id).replaceChildren();
  return fill(byId(id), {}, children);
}

// Kernels that share one function share a colour. The golden angle keeps neighbours apart.
const hueOf = (kernel) => (215 + kernel.listing * 137.508) % 360;
const standsFor = (kernel) => ({ "data-kernel": kernel.number, "--hue": hueOf(kernel) });
const titleOf = (kernel) => `${kernel.number} ${kernel.name}`;
const chip = (kernel, text = titleOf(kernel)) =>
  html("button", { class: "chip", ...standsFor(kernel) }, text);

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers, least = 0) => numbers.reduce((a, b) => Math.max(a, b), least);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const rounded = (x) => String(Number(x.toPrecision(3)));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function scaled(x, units) {
  const k = x > 0 ? clamp(Math.floor(Math.log10(x) / 3), 0, units.length - 1) : 0;
  return `${rounded(x / 1000 ** k)} ${units[k]}`;
}

const timeText = (seconds) => (seconds ? scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]) : "–");
const bytesText = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB"]);
const flopsText = (flops) => scaled(flops, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const rateText = (amount, seconds) => (amount && seconds ? rounded(amount / seconds / 1e9) : "–");

// Scrolls a panel, and never the page, so that one of its rows can be seen.
function keepInView(panel, row) {
  const [offset, room] = [row?.offsetTop - panel.scrollTop, panel.clientHeight - row?.offsetHeight];
  if (offset < 0 || offset > room) panel.scrollTop = row.offsetTop - room / 2;
}

const tableRow = (cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));

function figures(pairs) {
  return pairs.map(([value, label]) =>
    html("div", {}, html("dt", {}, label), html("dd", {}, value)));
}
