// A layered drawing of an acyclic graph, from the top down. It places both the ops in a kernel
// and the kernels in a step.

// Each item has a `width`, a `height` and `parents`, which come before it in `items`.
// Gives each an `x` (its centre) and a `y` (its top), and returns the size of the whole.
function layOut(items, gapX, gapY) {
  const children = new Map(items.map((item) => [item, []]));
  for (const item of items) {
    item.rank = largest(item.parents.map((parent) => parent.rank + 1));
    for (const parent of item.parents) children.get(parent).push(item);
  }
  // Whatever has no more parents than children sinks to just above its first user.
  for (const item of [...items].reverse()) {
    const below = children.get(item);
    if (below.length && below.length >= item.parents.length) {
      item.rank = below.reduce((rank, child) => Math.min(rank, child.rank), Infinity) - 1;
    }
  }
  const ranks = [];
  for (const item of items) (ranks[item.rank] ??= []).push(item);
  const rows = ranks.filter(Boolean);

  for (const item of items) item.x = 0;
  for (const row of rows) spread(row, () => [], gapX);
  for (let sweep = 0; sweep < 3; sweep++) {
    for (const row of [...rows].reverse()) spread(row, (item) => children.get(item), gapX);
    for (const row of rows) spread(row, (item) => item.parents, gapX);
  }
  for (const row of [...rows].reverse()) spread(row, (item) => children.get(item), gapX);

  const left = -largest(items.map((item) => item.width / 2 - item.x), -Infinity);
  let y = 0;
  for (const row of rows) {
    for (const item of row) Object.assign(item, { x: item.x - left, y });
    y += largest(row.map((item) => item.height)) + gapY;
  }
  const width = largest(items.map((item) => item.x + item.width / 2));
  return { width, height: Math.max(y - gapY, 0) };
}

// Moves each item of a row toward the mean of its neighbours, the nearer ones counting for more.
// Items that would overlap form a run, which settles where its members are best served together.
function spread(row, neighboursOf, gap) {
  for (const item of row) {
    const near = neighboursOf(item);
    const weights = near.map((other) => 1 / (other.rank - item.rank) ** 2);
    item.wish = near.length ? sum(near.map((u, k) => u.x * weights[k])) / sum(weights) : item.x;
  }
  row.sort((a, b) => a.wish - b.wish);
  const runs = [];
  for (const item of row) {
    let run = { size: 1, width: item.width + gap, left: item.wish - item.width / 2 };
    while (runs.length && runs.at(-1).left + runs.at(-1).width > run.left) {
      const before = runs.pop();
      const size = before.size + run.size;
      const left = (before.left * before.size + (run.left - before.width) * run.size) / size;
      run = { size, left, width: before.width + run.width };
    }
    runs.push(run);
  }
  let next = 0;
  for (let { size, left } of runs) {
    for (; size > 0; size--, next++) {
      row[next].x = left + row[next].width / 2;
      left += row[next].width + gap;
    }
  }
}
