"""The rules of the language, one program for each. In these, `;` stands for a new line."""

import pytest

from uop_ir import FaultError, ParseError, interpret, parse

B = "%b = buffer 4 dtype=i32 slot=0 data=[1 2 3 4]; "
LOADED = B + "%b0 = shrink %b 0 shape=[]; %k = load %b0; "
MASKED = LOADED + "%low = max %k 0; %m = mod %low 2; "
LOOP = B + "%i = range 4; %v = shrink %b %i shape=[]; %s = store %v 7; "
X = "%xb = buffer 2 dtype=f32 slot=9 data=[2.0 3.0]; %xs = load %xb; %x = index %xs 0; "
P = "%p = param 0 dtype=i32; "


def run(program):
    module = parse(program.replace(";", "\n"))
    interpret(module.graph(list(module.asserts.values())), module.arrays())


VALID = [
    # Text
    "%a=add 1 2;\t%t\t=\tassert  %a 3  # é ü",
    "%0 = const 1; %_ = const 1; %A_b9 = add %0 %_; %t = assert %A_b9 2#comment",
    "%t = assert -2147483648 -02147483648; %u = assert -0 0; %v = assert 2147483647 2147483647",
    "%a = assert 1. 1.0; %b = assert .5 0.5; %c = assert 1e3 1000.0; %d = assert 2.5E-2 0.025",
    "%a = assert 1e39 inf; %b = assert -1e999 -inf; %c = assert 1e-60 0.0; %d = assert 1.e+1 10.",
    "%t = assert 1.00000005960464477539062500001 1.0",  # a double first, and that is a tie
    "%a = expand 1 shape=[ 2\t3 ]",
    "%a = buffer 1 slot=3 dtype=i32",
    # Elementwise
    "%a = const 3 dtype=f32; %t = assert %a 3.0; %b = const -2 dtype=bool; %u = assert %b true",
    "%a = const true dtype=f32; %t = assert %a 1.0; %b = const 1.5 dtype=f32",
    "%a = div -2147483648 -1; %t = assert %a -2147483648; %b = mod %a -1; %u = assert %b 0",
    "%a = cast -2147483648.0 dtype=i32; %t = assert %a -2147483648",
    "%a = where true false true; %b = stage %a; %c = detach %b; %t = assert %c false",
    "%never = div 1 0; %t = assert 1 1",
    # Shapes
    "%a = stack 5; %b = reshape %a shape=[]; %t = assert %b 5",
    "%a = expand 5 shape=[]; %b = permute %a order=[]; %c = pad %b pads=[]; %t = assert %c 5",
    "%a = shrink 5 shape=[]; %t = assert %a 5",
    "%a = stack 1 2; %b = stack %a %a; %c = reduce %b op=mul pop=2; %t = assert %c 4",
    "%a = stack 1 2; %unused = index %a 2",
    # Calls
    P + "%q = param 0 dtype=f32; %a = add %p 1; %b = add %q 1.0",
    P + "%q = param 0 dtype=f32; %c = cast %q dtype=i32; %f = call %p %c; %r = call %f 2.5;"
    "%t = assert %r 2",
    "%p = param 2 dtype=i32 shape=[]; %r = call %p true 1.0 7; %t = assert %r 7",
    LOADED + P + "%r = call %p %k; %t = assert %r 1",
    "%bad = div 1 0; %f = call %bad; %t = assert 1 1",
    # Memory
    "%a = buffer 1 dtype=i32 slot=7; %b = buffer 1 dtype=bool slot=2 data=[true]",
    "%a = buffer 3 dtype=f32 slot=0 data=[nan -inf 1e50]",
    B + "%v = shrink %b 1 shape=[3]; %w = shrink %v 2 shape=[]; %x = load %w; %t = assert %x 4",
    LOADED + "%s = store %b0 5; %same = store %b0 5; %b1 = after %b %s; %b2 = after %b %same",
    B + "%v = shrink %b 0 shape=[3]; %w = shrink %b 1 shape=[3]; %x = load %v; %s = store %w %x;"
    "%b1 = after %b %s; %y = load %b1; %z = stack 1 1 2 3; %t = assert %y %z",
    # Loops
    "%i = range 3; %j = range 3; %unused = add %i %j",
    LOOP + "%e = end %s %i; %same = end %s %i; %b1 = after %b %e",
    LOOP
    + "%own = after %b %s; %e = end %s %i; %x = load %b; %y = stack 1 2 3 4; %t = assert %x %y",
    LOOP + "%own = after %b %s; %e = end %s %i; %b1 = after %b %e",
    LOOP + "%e = end %s %s %i; %b1 = after %b %e; %x = load %b1; %y = expand 7 shape=[4];"
    "%t = assert %x %y",
    B + "%i = range 3; %view = shrink %b %i shape=[2]",
    LOOP + "%e = end %s %i; %b1 = after %b %e; %w = shrink %b1 0 shape=[]; %n = load %w;"
    "%j = range %n; %unused = add %i %n",
    # Intervals
    MASKED + "%o = add %m 2; %v = shrink %b %o shape=[]",
    MASKED + "%o = mul %m -3; %p = add %o 3; %v = shrink %b %p shape=[]",
    MASKED + "%o = shl 1 %m; %v = shrink %b %o shape=[2]",
    MASKED + "%o = div %low 1000000000; %v = shrink %b %o shape=[2]",
    MASKED + "%c = cmplt %k 0; %o = where %c 3 %m; %v = shrink %b %o shape=[]",
    MASKED + "%c = cmplt %k 0; %o = cast %c dtype=i32; %v = shrink %b %o shape=[3]",
    MASKED + "%row = stack 3 %m 0; %o = index %row %k; %v = shrink %b %o shape=[]",
    MASKED + "%o = relu %k; %p = mod %o -4; %v = shrink %b %p shape=[]",
    MASKED + "%i = range %m; %v = shrink %b %i shape=[4]",
    B + "%i = range -5; %v = shrink %b %i shape=[4]",
    # Gradients
    X + "%g = gradient %x %x; %t = assert %g 1.0",
    X + "%y = mul %x %x; %g = gradient %y %x; %h = gradient %g %x; %t = assert %h 2.0",
    X + "%g = gradient 1.0 %xs; %z = stack 0.0 0.0; %t = assert %g %z",
    X + "%f = call 5.0; %y = mul %x %f; %g = gradient %y %x; %t = assert %g 5.0",
    X + "%r = reduce %xs op=mul; %d = detach %r; %y = mul %d %x; %g = gradient %y %xs;"
    "%z = stack 6.0 0.0; %t = assert %g %z",
    X + "%r = reduce %xs op=mul; %y = mul %r %r; %g = gradient %y %r; %t = assert %g 12.0",
    X + "%p = param 0 dtype=f32; %f = call %p %x; %c = cmplt %f 9.0; %y = where %c %x 0.0;"
    "%g = gradient %y %x; %t = assert %g 1.0",
    "%p = param 0 dtype=f32; %y = mul %p %p; %g = gradient %y %p; %r = call %g 3.0;"
    "%t = assert %r 6.0",
    "%p = param 0 dtype=f32; %y = call %p 2.0; %g = gradient %y %p; %t = assert %g 0.0",
    "%x = add 1.0 2.0; %same = cast %x dtype=f32; %y = mul %x %same; %g = gradient %y %same;"
    "%t = assert %g 3.0",
    "%x = add 1.0 2.0; %r = reshape %x shape=[]; %y = mul %x %r; %g = gradient %y %r;"
    "%t = assert %g 3.0",
    X + "%one = const 1; %y = index %xs %one; %g = gradient %y %xs; %z = stack 0.0 1.0;"
    "%t = assert %g %z",
]

BAD_LITERALS = "+1 0x10 1_000 infinity -nan NaN True . - 1e 1.0f e3 --1 1,0 +1.0 % 2147483648"

INVALID = [
    # Text
    *((f"%a = stack {literal}", "stack: expected") for literal in BAD_LITERALS.split()),
    ("%a = const -2147483649 dtype=f32", "fits i32"),
    ("%a = const " + "9" * 5000, "a literal"),
    ("%a = const \u0661", "ASCII"),
    ("a = add 1 2", "`%name = op ...`"),
    ("%a add 1 2", "expected `=`"),
    ("%a.b = add 1 2", "expected `=`"),
    ("%a =", "expected an op"),
    ("%a = ADD 1 2", "did you mean `add`"),
    ("%a = add %a 1", "defined above"),
    ("%a = cast 1 dtype = f32", "no space around"),
    ("%a = cast 1 dtype= f32", "no space around"),
    ("%a = cast 1 dtpye=f32", "did you mean `dtype`"),
    ("%a = cast 1 dtype=void", "bool, i32 or f32"),
    ("%a = expand 1 shape=[2,3]", "separated by spaces"),
    ("%a = expand 1 shape=[2 3", "closed by"),
    ("%a = expand 1 shape=[[2]]", "integers from 1"),
    ("%a = expand 1 shape=2", "a list"),
    ("%a = expand 1 shape=[2.0]", "integers from 1"),
    ("%a = expand 1 shape=[true]", "integers from 1"),
    ("%a = expand 1 shape=[2]x", "a list"),
    # What only extensions allow
    *((f"%a = {op} 1.0", "extension") for op in ("tanh", "cos", "abs", "ir_exp")),
    ("%a = min 1 2", "extension"),
    ("%a = cast 1 dtype=f64", "extension"),
    ("%a = alloc 0 dtype=i32", "from 1"),
    ("%a = alloc 1 dtype=i32 id=0", "found `id=`"),
    ("%a = range 4 kind=vector", "it is an extension"),
    ("%a = stack 1; %b = index %a", "at least 2 operands"),
    ("%a = const 1; extensions 1", "before every statement"),
    ("extensions 2", "the newest"),
    # Types
    *(
        (f"%a = {op} true true", "found bool")
        for op in ["add", "mul", "max", "cmplt", "div", "sub"]
    ),
    *((f"%a = {op} 1.0 1.0", "found f32") for op in ["xor", "shl", "div", "mod", "cmpeq"]),
    *((f"%a = {op} 1", "found i32") for op in ["recip", "sqrt", "sin", "exp", "log", "floor"]),
    ("%a = fdiv 1 2", "found i32"),
    ("%a = const 1.0 dtype=i32", "integer or bool literal"),
    ("%a = const 0.0 dtype=bool", "integer or bool literal"),
    ("%a = const 1; %b = const %a", "a literal"),
    ("%a = where 1 2 3", "bool condition"),
    ("%t = assert 1 1.0", "one dtype"),
    ("%t = assert 1 1; %u = assert %t %t", "a value"),
    ("%t = assert 1 1; %u = stage %t", "a value"),
    ("%t = assert 1 1; %u = call 1 %t", "a value"),
    (B + "%t = assert %b %b", "a value"),
    (B + "%n = neg %b", "a value"),
    (B + "%n = index %b 0", "a value"),
    (LOADED + "%i = range %b0", "a value"),
    (LOADED + "%v = shrink %b %b0 shape=[]", "a value"),
    # Shapes
    ("%a = stack", "at least 1"),
    ("%a = stack 1 2; %b = index %a 0.0", "expected i32"),
    ("%a = stack 1 2; %b = index %a %a", "scalar"),
    ("%a = stack 1 2; %b = shrink %a 0 shape=[]", "window"),
    ("%a = stack 1 2; %b = shrink %a 1 shape=[2]", "provably"),
    ("%a = stack 1; %b = expand %a shape=[]", "size 1"),
    ("%a = stack 1 2; %b = pad %a pads=[1]", "two amounts"),
    ("%a = stack 1 2; %b = permute %a order=[-1]", "integers from 0"),
    ("%a = stack 1 2; %b = reduce %a", "`op=`"),
    ("%a = stack 1 2; %b = reduce %a op=min", "add, mul or max"),
    ("%a = stack 1 2; %b = reduce %a op=add pop=0", "from 1"),
    # Calls
    ("%p = param -1 dtype=i32", "from 0"),
    ("%p = param 0", "`dtype=`"),
    ("%n = const 0; %p = param %n dtype=i32", "integer literal"),
    (P + "%q = param 0 dtype=bool; %a = where %q %p 1", "one type for param 0"),
    (P + "%q = param 0 dtype=i32 shape=[2]; %a = index %q %p", "one type for param 0"),
    (P + "%q = param 0 dtype=f32; %a = call 1 %p %q", "one type for param 0"),
    (P + "%f = call 1 %p; %r = call %f", "no argument"),
    (LOADED + P + "%f = call %p %k; %r = call %f", "depend on memory"),
    # Memory
    ("%n = const 2; %a = buffer %n dtype=i32 slot=0", "integer literal"),
    ("%a = buffer 1 dtype=i32 slot=-1", "from 0"),
    ("%a = buffer 2 dtype=i32 slot=0 data=[1]", "2 literals"),
    ("%a = buffer 1 dtype=f32 slot=0 data=[1]", "dtype f32"),
    ("%a = buffer 1 dtype=bool slot=0 data=[1]", "dtype bool"),
    ("%a = buffer 1 dtype=i32 slot=0 data=[true]", "dtype i32"),
    ("%a = buffer 1 dtype=i32 slot=0 data=[2147483648]", "dtype i32"),
    ("%a = alloc 1 dtype=i32 data=[1]", "found `data=`"),
    ("%a = alloc 1 dtype=i32 slot=0", "found `slot=`"),
    (B + "%v = shrink %b 0 shape=[2 2]", "one axis"),
    (B + "%v = shrink %b 0 0 shape=[2]", "one offset"),
    (B + "%v = shrink %b shape=[2]", "one offset"),
    (LOADED + "%s = store %b0 1.0", "one dtype"),
    (LOADED + "%s = store %b0 %b0", "a value"),
    (LOADED + "%s = store %b0 1; %b1 = after %b0 %s", "buffer, alloc or after"),
    (LOADED + "%s = store %b0 1; %b1 = after %b %s; %b2 = after %b1 %s", "the version that"),
    (LOADED + "%t = assert 1 1; %b1 = after %b %t", "a store or an end"),
    (
        LOADED + "%s = store %b0 1; %b1 = after %b %s; %v = shrink %b1 0 shape=[]; %n = load %v;"
        "%low = max %n 0; %o = mod %low 4; %w = shrink %b %o shape=[]; %unused = load %w",
        "no such order",
    ),
    # Loops
    (LOOP + "%e = end %i", "at least 2"),
    (LOOP + "%t = assert 1 1; %e = end %s %t %i", "a store or an end"),
    (LOOP + "%own = after %b %s; %e = end %own %i", "a store or an end"),
    (P + "%i = range 2; %c = call %p %i", "no open range"),
    ("%i = range 2; %c = call %i", "no open range"),
    ("%i = range 2; %c = stack %i", "no open range"),
    (B + "%i = range 2; %v = shrink %b %i shape=[2]; %x = load %v", "no open range"),
    (LOOP + "%own = after %b %s; %e = end %s %i; %x = load %own", "no open range"),
    (LOOP + "%own = after %b %s; %e = end %s %i; %b1 = after %own %e", "from outside the loop"),
    (
        LOOP + "%e = end %s %i; %b1 = after %b %e; %w = shrink %b1 %i shape=[];"
        "%late = store %w 1; %b2 = after %b1 %late",
        "an end of `%i`",
    ),
    (
        B + "%i = range 2; %j = range 2; %o = add %i %j; %v = shrink %b %o shape=[];"
        "%s = store %v 1; %e = end %s %i; %f = end %s %j; %b1 = after %b %f",
        "an end of",
    ),
    (
        LOOP + "%c = alloc 4 dtype=i32; %w = shrink %c %i shape=[]; %t = store %w 1;"
        "%e = end %s %t %i; %b1 = after %b %e",
        "an `after` of `%c`",
    ),
    (
        LOADED + "%s = store %b0 9; %b1 = after %b %s; %i = range 4; %old = shrink %b %i shape=[];"
        "%x = load %old; %new = shrink %b1 %i shape=[]; %t = store %new %x; %e = end %t %i;"
        "%b2 = after %b1 %e",
        "no such order",
    ),
    (
        LOOP + "%e = end %s %i; %b1 = after %b %e; %j = range 4; %old = shrink %b %j shape=[];"
        "%x = load %old; %new = shrink %b1 %j shape=[]; %t = store %new %x; %f = end %t %j;"
        "%b2 = after %b1 %f",
        "no such order",
    ),
    (
        LOOP + "%own = after %b %s; %w = shrink %own %i shape=[]; %n = load %w; %low = max %n 0;"
        "%o = mod %low 4; %old = shrink %b %o shape=[]; %x = load %old; %t = store %w %x;"
        "%e = end %t %i; %b1 = after %b %e",
        "no such order",
    ),
    # Intervals
    (MASKED + "%o = add %m 3; %v = shrink %b %o shape=[]", "[3, 4]"),
    (MASKED + "%o = add %low 1; %p = mod %o 4; %v = shrink %b %p shape=[]", "[-3, 3]"),
    (MASKED + "%o = where true 0 4; %v = shrink %b %o shape=[]", "[0, 4]"),
    (MASKED + "%o = xor %m 1; %v = shrink %b %o shape=[]", "2147483647"),
    (B + "%o = cast false dtype=i32; %v = shrink %b %o shape=[4]", "[0, 1]"),
    (B + P + "%v = shrink %b %p shape=[]", "2147483647"),
    (B + "%i = range 0; %o = add %i 4; %v = shrink %b %o shape=[]", "found 4"),
    # Gradients
    (X + "%g = gradient %xs %x", "scalar"),
    (X + "%n = cast %x dtype=i32; %g = gradient %x %n", "expected f32"),
    (X + "%c = const 2.0; %y = mul %c %x; %g = gradient %y %c", "literal"),
    (X + "%y = reduce %xs op=mul; %g = gradient %y %xs", "op=mul"),
    (X + "%o = add 0 1; %y = index %xs %o; %g = gradient %y %xs", "computed offset"),
    ("%x = add 1.0 2.0; %f = mul %x %x; %y = call %f; %g = gradient %y %x", "`call`"),
    (X + "%y = call 1.0 %x; %g = gradient %y %x", "`call`"),
    (X + "%i = range 2; %f = cast %i dtype=f32; %g = gradient %x %f", "open range"),
    (
        X + "%a = alloc 2 dtype=f32; %i = range 2; %v = shrink %a %i shape=[]; %s = store %v %x;"
        "%e = end %s %i; %a1 = after %a %e; %l = load %a1; %y = index %l 0; %g = gradient %y %x",
        "differentiable",
    ),
]

FAULTS = [
    "%a = mod 1 0; %t = assert %a 0",
    "%a = div 1 0; %b = where true 1 %a; %t = assert %b 1",
    "%a = cast 2147483648.0 dtype=i32; %t = assert %a %a",
    "%a = div 1 0; %b = call 1 %a; %t = assert %b 1",
    P + "%a = call 1 %p; %t = assert %a 1",
    P + "%i = range %p; %b = alloc 1 dtype=i32; %v = shrink %b 0 shape=[]; %s = store %v %i;"
    "%e = end %s %i; %b1 = after %b %e; %x = load %b1; %t = assert %x %x",
]


@pytest.mark.parametrize("program", VALID)
def test_valid(program):
    run(program)


@pytest.mark.parametrize(("program", "reason"), INVALID, ids=lambda text: text[-60:])
def test_invalid(program, reason):
    with pytest.raises(ParseError) as caught:
        parse(program.replace(";", "\n"))
    assert reason in caught.value.reason


@pytest.mark.parametrize("program", FAULTS)
def test_faults(program):
    with pytest.raises(FaultError) as caught:
        run(program)
    assert caught.value.kind != "assert"


def test_equal_lines_are_one_node_unless_they_declare_something():
    lines = ["add 1 2", "const 0.0", "const -0.0", "const 1", "const 1.0", "const true"]
    lines += ["const nan", "alloc 1 dtype=i32", "range 2"]
    module = parse("\n".join(f"%{k}{x} = {s}" for k, s in enumerate(lines) for x in "ab"))
    assert [module[f"{k}a"] is module[f"{k}b"] for k in range(9)] == [True] * 7 + [False] * 2
    assert len({module[f"{k}a"] for k in range(9)}) == 9


def test_a_gradient_is_the_node_that_autodiff_gives_for_the_whole_graph():
    from uop_ir import gradients

    text = X + "%w = exp2 %x; %h = sin %w; %a = mul %h %w; %b = max %a %x; %c = add %b %a;"
    module = parse((text + "%y = mul %c %h; %g = gradient %y %h").replace(";", "\n"))
    assert module["g"] is gradients(module["y"], [module["h"]])[0]
