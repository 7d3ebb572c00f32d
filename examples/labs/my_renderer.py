"""A solution to the renderer lab: scalar C, with a variable for each node.

uop check renderer my_renderer:render
"""

import math

from uop_ir import Op, dtypes, toposort

TYPES = {
    **{dtypes.bool: "bool", dtypes.u8: "uint8_t", dtypes.i32: "int32_t", dtypes.i64: "int64_t"},
    **{dtypes.f16: "uint16_t", dtypes.bf16: "uint16_t", dtypes.f32: "float", dtypes.f64: "double"},
}
QUIET_NAN = {dtypes.f32: "0x7fc00000", dtypes.f64: "0x7ff8000000000000"}

PRELUDE = """\
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#define BITS(from, to, x) ((union { from a; to b; }){x}.b)
static inline float from_bf16(uint16_t h) { return BITS(uint32_t, float, (uint32_t)h << 16); }
static inline uint16_t to_bf16(float x) {
  uint32_t b = BITS(float, uint32_t, x);
  return x != x ? 0x7fc0 : (b + 0x7fff + (b >> 16 & 1)) >> 16;
}
static inline float from_f16(uint16_t h) {
  int e = h >> 10 & 31, m = h & 1023;
  float size = e == 31 ? (m ? NAN : INFINITY) : e ? ldexpf(m + 1024, e - 25) : ldexpf(m, -24);
  return h >> 15 ? -size : size;
}
static inline uint16_t to_f16(float x) {
  float size = fabsf(x);
  int sign = signbit(x) ? 0x8000 : 0;
  if (!(size < 65520)) return sign | (x != x ? 0x7e00 : 0x7c00);
  int e = size < 0x1p-14f ? -14 : ilogbf(size);
  return sign | (((e + 14) << 10) + (int)rintf(ldexpf(size, 10 - e)));
}
"""


def render(plan, context):
    """The plan as one file of C: a function for each kernel, and an entry point."""
    functions = [function(f"kernel_{k}", kernel) for k, kernel in enumerate(plan.kernels)]
    entry = portable_entry(plan) if context.portable else runtime_entry(plan)
    return "\n".join([PRELUDE, *functions, *entry, ""])


def runtime_entry(plan):
    yield "int uop_run(void *const *buffers, int64_t start, int64_t stop, const void *host) {"
    yield "  unsigned fault = -1;  /* as unsigned, no fault is above every code */"
    for k, kernel in enumerate(plan.kernels):
        arguments = ", ".join(["fault", *(f"buffers[{arg}]" for arg in kernel.args)])
        yield f"  if (start <= {k} && {k} < stop) fault = kernel_{k}({arguments});"
    yield "  return (int)fault;\n}"


def portable_entry(plan):
    given = [f"{TYPES[b.dtype]} *b{k}" for k, b in enumerate(plan.buffers) if b.slot is not None]
    yield f"void kernel({', '.join(given) or 'void'}) {{"
    for k, b in enumerate(plan.buffers):
        if b.slot is None:
            yield f"  static {TYPES[b.dtype]} b{k}[{max(b.size, 1)}];"
        if b.zeroed:
            yield f"  memset(b{k}, 0, sizeof b{k});"
    for k, kernel in enumerate(plan.kernels):
        yield f"  kernel_{k}({', '.join(['0', *(f'b{arg}' for arg in kernel.args)])});"
    yield "}"


def function(name, kernel):
    names = {param: f"p{k}" for k, param in enumerate(kernel.params)}
    params = [f"{TYPES[param.dtype]} *restrict {names[param]}" for param in kernel.params]
    lines = [f"static unsigned {name}({', '.join(['unsigned fault', *params])}) {{"]
    for node in toposort(kernel.body):
        if node.op is Op.ALLOC:
            names[node] = f"a{len(names)}"
            # A large one would overflow the stack. A small one may live in a register.
            kind = "static _Thread_local " if node.size > 4096 else ""
            lines.append(f"  {kind}{TYPES[node.dtype]} {names[node]}[{node.size}];")
    for node in kernel.body:
        lines += statement(node, names, "  ")
    return "\n".join([*lines, "  return fault;", "}", ""])


def statement(node, outer, indent):
    """A block of its own, since a load must read afresh in each statement."""
    names, lines = dict(outer), []
    inputs = node.src[-1].src if node.op is Op.END else node.src
    for u in toposort(inputs, lambda u: () if u in outer else u.src):
        if u in outer:
            continue
        if u.op is Op.CONST:
            names[u] = literal(u.arg, u.dtype)
        elif u.op is Op.SHRINK:
            names[u] = f"{names[u.src[0]]}[{names[u.src[1]]}]"
        else:
            value = expression(u, *[names[x] for x in u.src])
            names[u] = f"v{len(indent)}_{len(lines)}"
            lines.append(f"{indent}  {TYPES[u.dtype]} {names[u]} = {value};")
    if node.op is Op.STORE:
        lines.append(f"{indent}  {names[node.src[0]]} = {names[node.src[1]]};")
    elif node.op is Op.CHECK:
        lines.append(
            f"{indent}  if (!{names[node.src[0]]} && {node.arg} < fault) fault = {node.arg};"
        )
    else:
        *body, counter = node.src
        i, count = f"i{len(indent) // 4}", names[counter.src[0]]
        lines.append(f"{indent}  for ({TYPES[counter.dtype]} {i} = 0; {i} < {count}; {i}++) {{")
        for inner in body:
            lines += statement(inner, outer | {counter: i}, indent + "    ")
        lines.append(f"{indent}  }}")
    return [indent + "{", *lines, indent + "}"]


def literal(value, dtype):
    if not dtype.is_float:
        return "INT64_MIN" if value == -(2**63) else f"(({TYPES[dtype]}){int(value)})"
    spelled = value.hex().replace("inf", "INFINITY") if not math.isnan(value) else "NAN"
    return f"to_{dtype}({spelled})" if dtype.is_storage else f"(({TYPES[dtype]}){spelled})"


def expression(node, a, b=None, c=None):
    """C for one op on the variables a, b and c. It is converted to the node's type afterwards."""
    dtype, old = node.dtype, node.src[0].dtype
    unsigned = "(uint64_t)" if dtype is dtypes.i64 else "(uint32_t)"
    wraps = unsigned if dtype.is_int else ""  # in C, signed overflow is undefined
    match node.op:
        case Op.LOAD:
            return a
        case Op.ADD:
            return f"{wraps}{a} + {b}"
        case Op.MUL:
            return f"{wraps}{a} * {b}"
        case Op.SHL:
            return f"{wraps}{a} << {b}"
        case Op.XOR:
            return f"{a} ^ {b}"
        case Op.DIV:
            return f"{b} == -1 ? -{wraps}{a} : {wraps}({a} / {b})"
        case Op.MOD:
            return f"{b} == -1 ? 0 : {a} % {b}"
        case Op.RECIP:
            return f"1 / {a}"
        case Op.CMPLT:
            return f"{a} < {b}"
        case Op.WHERE:
            return f"{a} ? {b} : {c}"
        case Op.MAX if dtype.is_float:
            return f"{a} < {b} || {b} != {b} || ({a} == {b} && signbit({a})) ? {b} : {a}"
        case Op.MAX:
            return f"{a} < {b} ? {b} : {a}"
        case Op.CAST:
            value = f"from_{old}({a})" if old.is_storage else a
            return f"to_{dtype}({value})" if dtype.is_storage else value
        case Op.BITCAST:
            bits = f"BITS({TYPES[old]}, {TYPES[dtype]}, {a})"
            reads_a_float = old.is_float and dtype.is_int
            return f"{a} != {a} ? {QUIET_NAN[old]} : {bits}" if reads_a_float else bits
    raise NotImplementedError(node.op)
