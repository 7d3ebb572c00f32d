"""Section 6 of the language, read as literally as possible, and random programs to try it on.

Nothing here uses uop_ir. Versions are immutable lists, so no order is ever worked out: a load asks
for the version that it names, in the iteration where it belongs.
"""

import random
from dataclasses import dataclass, field


class Fault(Exception):  # noqa: N818
    pass


@dataclass(eq=False)
class Line:
    op: str
    args: tuple
    attrs: dict
    open: frozenset = frozenset()


@dataclass
class Frame:
    """One iteration: what is known in it, starting with its range and the storages' contents."""

    loop: Line | None
    known: dict = field(default_factory=dict)


def wrap(x):
    return (x + 2**31) % 2**32 - 2**31


class Naive:
    """Runs programs over i32, with vectors only loaded, indexed and stored."""

    def __init__(self, text):
        self.names, self.lines, equal = {}, [], {}
        for row in text.splitlines():
            name, _, op, *words = row.replace(" ]", "]").split(" data=")[0].split()
            attrs = dict(word.split("=") for word in words if "=" in word)
            if " data=" in row:
                attrs["data"] = tuple(map(int, row.split("data=[")[1].rstrip("]").split()))
            args = tuple(self.names[w] if w[0] == "%" else int(w) for w in words if "=" not in w)
            key = name if op in ("buffer", "alloc", "range") else (op, args, str(attrs))
            if key not in equal:
                line = equal[key] = Line(op, args, attrs)
                line.open = frozenset().union(*(x.open for x in args if isinstance(x, Line)))
                line.open |= {line} if op == "range" else set()
                line.open -= {args[-1]} if op == "end" else set()
                self.lines.append(line)
            self.names[name] = equal[key]
        self.ends = {u.args[-1]: u for u in self.lines if u.op == "end"}
        self.stores = {self.version(u.args[0]): u for u in self.lines if u.op == "store"}
        self.afters = {u.args: u for u in self.lines if u.op == "after"}
        self.places = {u: self.place(u) for u in self.lines}

    def version(self, view):
        return self.version(view.args[0]) if view.op == "shrink" else view

    def around(self, line):
        return set().union(*({r} | self.around(self.ends[r]) for r in line.open))

    def place(self, line):
        own = self.around(line)
        uses = [set() if u.op == "range" else self.around(u) for u in self.lines if line in u.args]
        if line.op == "load" and uses and (store := self.stores.get(self.version(line.args[0]))):
            shared = set.intersection(*uses)
            if len(shared) > len(own) and shared <= self.around(store):
                return shared
        return own

    def outputs(self):
        frames, results = [Frame(None)], []
        for buffer in (u for u in self.lines if u.op == "buffer"):
            last = buffer
            while later := [u for u in self.afters.values() if u.args[0] is last and not u.open]:
                [last] = later
            results.append(self.value(last, frames))
        return results

    def value(self, line, frames):
        if isinstance(line, int):
            return line
        frames = frames[: len(self.places[line]) + 1]
        if line not in frames[-1].known:
            frames[-1].known[line] = self.compute(line, frames)
        return frames[-1].known[line]

    def contents(self, version, frames):
        for frame in reversed(frames):
            if ("now", version) in frame.known:
                return frame.known["now", version]
        return self.value(version, frames)

    def window(self, view, frames):
        """The offset of a view, and its size, or None for a scalar."""
        if view.op != "shrink":
            return 0, len(self.contents(view, frames))
        size = view.attrs["shape"][1:-1]
        offset = self.window(view.args[0], frames)[0] + self.value(view.args[1], frames)
        return offset, int(size) if size else None

    def compute(self, line, frames):
        op, args = line.op, line.args
        if op in ("buffer", "alloc"):
            return list(line.attrs.get("data", [0] * args[0]))
        if op == "shrink":
            return self.window(line, frames)
        if op in ("load", "store"):
            at, size = self.window(args[0], frames)
            old = self.contents(self.version(args[0]), frames)
            if op == "load":
                return old[at] if size is None else old[at : at + size]
            new = self.value(args[1], frames)
            return old[:at] + ([new] if size is None else new) + old[at + (size or 1) :]
        if op == "after":
            result = self.value(args[1], frames)
            return result if args[1].op == "store" else result[args[0]]
        if op == "end":
            return self.loop(line, frames)
        a, b = (self.value(x, frames) for x in args)
        if (op == "index" and b not in range(len(a))) or (op in ("div", "mod") and b == 0):
            raise Fault
        if op in ("div", "mod"):
            quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
            return wrap(quotient if op == "div" else a - quotient * b)
        if op == "index":
            return a[b]
        return wrap({"add": a + b, "mul": a * b, "max": max(a, b), "xor": a ^ b}[op])

    def loop(self, end, frames):
        """The final contents of each version that the loop starts from."""
        r = end.args[-1]
        entries = [v for v, s in self.stores.items() if r in s.open and r not in v.open]
        now = {v: self.contents(v, frames) for v in entries}
        inside, pending = set(), [end]
        while pending:
            fresh = {x for x in pending.pop().args if isinstance(x, Line)} - inside
            inside |= fresh
            pending += fresh
        depth = len(frames)
        for k in range(self.value(r.args[0], frames)):
            inner = [*frames, Frame(r, {r: k} | {("now", v): x for v, x in now.items()})]
            for line in self.lines:
                place = self.places[line]
                if line in inside and r in place and len(place) == depth:
                    self.value(line, inner)
            now = {v: self.left_behind(v, inner) for v in entries}
        for line in self.lines:  # what the loop needs from outside is computed even if it is empty
            if line in inside and self.places[line] <= {f.loop for f in frames}:
                self.value(line, frames)
        return now

    def left_behind(self, version, frames):
        while store := self.stores.get(version):
            nested = [r for r in self.around(store) if len(self.places[r]) == len(frames)]
            effect = self.ends[nested[0]] if nested else store
            result = self.value(effect, frames)
            result = result[version] if nested else result
            if not (version := self.afters.get((version, effect))):
                break
        return result


SIZE = 4


def random_program(seed):
    """A program of nested loops over four storages. Most are valid; some have no order."""
    rng, rows = random.Random(seed), []

    def line(text):
        rows.append(f"%{len(rows)} = {text}")
        return f"%{len(rows) - 1}"

    def scalar(values):
        return rng.choice(values[-5:] if rng.random() < 0.6 else values)

    def offset(x, count):
        return line(f"mod {line(f'max {x} 0')} {count}")

    def block(loops, versions, values, vectors):
        """Returns the effects that are directly in this block."""
        values, vectors, effects = [*values], [*vectors], []
        for step in range(rng.randint(3, 7), -1, -1):
            k, choice = rng.randrange(len(versions)), rng.random()
            if step == 0 and not effects:
                choice = 0.7
            if choice < 0.25:
                at = rng.randrange(SIZE) if rng.random() < 0.6 else offset(scalar(values), SIZE)
                values.append(line(f"load {line(f'shrink {versions[k]} {at} shape=[]')}"))
            elif choice < 0.32 and not loops:
                view = line(f"shrink {versions[k]} {rng.randrange(3)} shape=[2]")
                vectors.append(line(f"load {view}"))
            elif choice < 0.38 and vectors:
                at = offset(scalar(values), rng.choice([2, 2, 2, 3]))
                values.append(line(f"index {rng.choice(vectors)} {at}"))
            elif choice < 0.55:
                op = rng.choice(["add", "add", "add", "mul", "xor", "max"] * 3 + ["div"])
                values.append(line(f"{op} {scalar(values)} {scalar(values)}"))
            elif choice < 0.8 or len(loops) == 3:
                at = line(f"add {scalar(values)} {loops[-1]}") if loops else scalar(values)
                for outer in loops[:-1]:
                    at = line(f"add {at} {outer}")
                view = line(f"shrink {versions[k]} {offset(at, 3)} shape=[2]")
                if vectors and rng.random() < 0.25:
                    effects.append(line(f"store {view} {rng.choice(vectors)}"))
                else:
                    view = line(f"shrink {view} {rng.randrange(2)} shape=[]")
                    value = line(f"add {scalar(values)} {rng.choice(loops or ['1'])}")
                    effects.append(line(f"store {view} {value}"))
                versions[k] = line(f"after {versions[k]} {effects[-1]}")
            else:
                count = rng.choice([0, 1, 2, 3, 3, offset(values[0], 4)])
                r, inner = line(f"range {count}"), [*versions]
                body = block([*loops, r], inner, [*values, r], vectors)
                effects.append(line(f"end {' '.join(rng.sample(body, len(body)))} {r}"))
                for j, version in enumerate(versions):
                    if inner[j] != version and rng.random() < 0.95:
                        versions[j] = line(f"after {version} {effects[-1]}")
        return effects

    def data():
        return " ".join(str(rng.randint(-3, 9)) for _ in range(SIZE))

    versions = [line(f"buffer {SIZE} dtype=i32 slot={k} data=[{data()}]") for k in range(3)]
    versions.append(line(f"alloc {SIZE} dtype=i32"))
    values = [line(f"load {line(f'shrink {versions[k]} {k} shape=[]')}") for k in range(3)]
    block([], versions, values, [])
    return "\n".join(rows)
