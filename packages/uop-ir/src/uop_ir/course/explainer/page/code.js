// The text views: a kernel's loops and source, the rewrites, and the whole source.

const TOKENS = new RegExp([
  /(?<comment>\/\*.*?\*\/)/,
  /\b(?<axis>thread|vector|unroll)(?=\()/,
  /\b(?<keyword>for|in|if|else|static|const|void|return|restrict|check|range)\b/,
  /\b(?<type>(?:u8|u16|b?f16|[fiu](?:32|64))(?:x\d+)?|bool|int)\b/,
  /\b(?<number>\d[\w.]*)/,
].map((part) => part.source).join("|"), "g");
const MOST_COLOURED = 60000; // characters; more would make selecting a kernel slow

function coloured(text) {
  const parts = [];
  let done = 0;
  for (const match of text.slice(0, MOST_COLOURED).matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(done, match.index), html("span", { class: kind }, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, text.slice(done)];
}

function drawCode(step, kernel) {
  const listing = kernel ? step.listings[kernel.listing] : { before: "", after: "", source: "" };
  const missing = "These loops came ready made, or the\nkernelizer does not give a plain form.";
  for (const [name, text] of Object.entries(listing)) {
    const parts = text === null ? html("span", { class: "comment" }, missing) : coloured(text);
    replace(`code-${name}`, parts).scrollTo(0, 0);
  }
  replace("code-of", kernel && chip(kernel));
}

function drawRewrites(step) {
  const total = sum(step.rewrites.map((rule) => rule.count));
  byId("tab-rewrites").textContent = `Rewrites (${total.toLocaleString("en")})`;
  const unfolded = step.rewrites.length < 4 || !step.kernels.length;
  const rules = step.rewrites.map(({ rule, reason, count: fired, examples }) => {
    const others = fired - sum(examples.map((example) => example[3]));
    const rows = examples.map(([before, after, letters, times]) =>
      tableRow([`${times}×`, before, "→", after, letters]));
    return html("details", { open: unfolded ? "" : undefined },
      html("summary", {},
        html("b", {}, `${fired}×`), html("code", {}, rule), html("span", {}, reason)),
      html("table", {}, rows),
      others > 0 && html("p", {}, `and ${others} more`));
  });
  replace("rewrites", rules.length ? rules : html("p", {}, "No rewrite rule fired."));
}

function showTab(step, name) {
  for (const tab of document.querySelectorAll("[role=tab]")) {
    const panel = tab.getAttribute("aria-controls");
    tab.setAttribute("aria-selected", panel === name);
    byId(panel).hidden = panel !== name;
  }
  byId("code-of").hidden = name !== "code";
  replace("source", name === "source" && coloured(step.source));
}
