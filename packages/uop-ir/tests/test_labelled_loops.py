"""`axis=upcast` and `axis=thread`, early effects, private scratch and the race rule."""

import pytest

import uop_ir
from uop_ir import AxisKind, FaultError, Op, ParseError, format_uir, parse, toposort


def read(text):
    return parse(text.replace(";", "\n"), path="p.uir")


def outputs(text):
    module = read(text)
    uop_ir.interpret(module.graph(), arrays := module.arrays())
    return [array.tolist() for array in arrays]


def reason(text):
    with pytest.raises(ParseError) as caught:
        read(text)
    return str(caught.value)


def kinds(text):
    kernels = [u.arg for u in toposort(read(text).graph().roots) if u.op is Op.KERNEL]
    return {u.arg.kind for k in kernels for u in toposort(k.body) if u.op is Op.RANGE}


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("%n = const 32; %r = range %n axis=upcast", True),
        ("%n = const true dtype=i32; %r = range %n axis=upcast", True),
        ("%n = mul 2 4; %r = range %n axis=upcast", False),
        ("%r = range -1 axis=upcast", False),
        ("%n = mul 2 -4; %r = range %n axis=thread", True),
        ("%r = range 4 axis=unroll", False),
        ("%r = range 4 axis=parallel", False),
        ("extensions 1; %r = range 4 kind=parallel", False),
        ("extensions 1; %r = range 4 axis=loop kind=loop", False),
    ],
)
def test_the_static_rules_of_an_axis(text, valid):
    assert read(text)["r"].op is Op.RANGE if valid else "range: expected" in reason(text)


def storing_at(lines, view="%o %at shape=[]", value="1"):
    return (
        "%o = buffer 99 dtype=i32 slot=0; %k = range 2; %t = range 5 axis=thread; %c = range 3;"
        f"%t6 = mul %t 6; %t3 = mul %t 3; %c2 = mul %c 2; %kc = add %k %c; {lines};"
        f"%v = shrink {view}; %x = add {value} %kc; %s = store %v %x;"
        "%ec = end %s %c; %et = end %ec %t; %ek = end %et %k; %o1 = after %o %ek"
    )


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("%a = add %t6 %c2; %at = add %a 1", None),
        ("%m = mul 6 %t; %a = add %c %m; %at = add %a 3", None),
        ("%a = add %t6 %c2; %at = add %a %k", None),
        ("%a = add %t6 3; %at = sub %a %c", None),
        ("%a = add %t6 %c2; %at = add %a 2", "from 0 to 5 elements past `%t` * 6, found 2 to 6"),
        ("%a = add %t3 %c; %at = add %a %k", "found 0 to 3"),
        ("%a = add %c %c; %b = add %a %a; %at = add %t6 %b", "found 0 to 8"),
        ("%a = xor %c 1; %b = max %a 0; %d = mod %b 7; %at = add %t6 %d", "found 0 to 6"),
        ("%at = add %t 2", "found 2 to 2"),
        ("%a = mul %c 5; %at = add %a %t", "found 0 to 10"),
        ("%a = add %t3 %c; %at = mul %a 2", "times a positive literal"),
        ("%at = shl %t 1", "times a positive literal"),
        ("%a = mul %t 2; %at = mul %a 3", "times a positive literal"),
        ("%at = sub 4 %t", "times a positive literal"),
        ("%at = mul %t 0", "times a positive literal"),
        ("%at = mul %t %t", "times a positive literal"),
        ("%at = add %t %t", "found several"),
    ],
)
def test_the_race_rule_reads_offsets_as_written(lines, problem):
    text = storing_at(lines)
    assert problem in reason(text) if problem else any(outputs(text)[0])


def test_the_offsets_of_every_view_are_terms():
    assert any(outputs(storing_at("%w = shrink %o %t3 shape=[3]", "%w %c shape=[]"))[0])
    wide = "%o = buffer 99 dtype=i32 slot=0; %t = range 5 axis=thread; %at = mul %t 2;"
    wide += "%v = shrink %o %at shape=[{0}]; %x = expand 1 shape=[{0}]; %s = store %v %x;"
    wide += "%e = end %s %t; %o1 = after %o %e"
    assert sum(outputs(wide.format(2))[0]) == 10
    assert "found 0 to 2" in reason(wide.format(3))


def test_a_race_shows_both_accesses():
    loading = "%at = add %t3 %c; %w = shrink %o %t6 shape=[]; %l = load %w"
    first, _, _, second, line, _ = reason(storing_at(loading, value="%l")).splitlines()
    assert first.startswith("p.uir:11:7: load: may race with the store `%s` on `%o`")
    assert first.endswith("expected one stride, found 6 here and 3 there")
    assert second.startswith("p.uir:14:7: the other access") and "%s = store %v %x" in line
    assert read(storing_at(loading))  # no end depends on the load, so it never runs


def test_a_doubling_offset_is_checked_at_once():
    chain = "".join(f"%z{k + 1} = add %z{k} %z{k};" for k in range(300))
    assert read(storing_at(f"%z0 = mul %c 0; {chain} %at = add %t %z300"))


FIVES = """%o = buffer 3 dtype=i32 slot=0; %a = alloc {size} dtype=i32; %t = range 3 {label}
%v = shrink %a 0 shape=[]; %old = load %v; %five = mul %t 0; %sum = add %old %five
%new = add %sum 5; %s = store %v %new; %a1 = after %a %s; %v1 = shrink %a1 0 shape=[]
%got = load %v1; %w = shrink %o %t shape=[]; %so = store %w %got; %e = end %s %so %t
%o1 = after %o %e; %a2 = after %a %e
"""


@pytest.mark.parametrize("size", [1, 100_000])
def test_only_a_thread_loop_has_private_scratch(size):
    for label, expected in [("loop", [5, 10, 15]), ("upcast", [5, 10, 15]), ("thread", [5] * 3)]:
        assert outputs(FIVES.format(size=size, label=f"axis={label}")) == [expected]


def test_any_access_outside_makes_an_alloc_shared():
    text = FIVES.format(size=1, label="axis=thread")
    shown = reason(text + "%unused = load %a2").splitlines()
    assert "shared because of this access" in shown[-3] and "%unused" in shown[-2]
    assert outputs(text + "%j = range 1; %u = shrink %a2 %j shape=[]; %x = load %u") == [[5] * 3]
    module = read(text)
    with pytest.raises(ParseError, match="private to each iteration"):
        module.graph(results=[module["a2"].load()])


def test_labels_print_and_read_back_before_and_after_lowering():
    module = read(FIVES.format(size=1, label="axis=thread") + "%u = range 7 axis=upcast")
    text = format_uir(module)
    assert "extensions" not in text and parse(text).names.items() >= module.names.items()
    assert parse(format_uir(module.graph()))["out0"] is module.graph().roots[0]


EARLY = """%b = buffer 3 dtype=i32 slot=0 data=[1 2 3]; %c = buffer 2 dtype=i32 slot=1
%v = shrink %b 2 shape=[]; %x = load %v; %y = {}; %first = store %v %y; %i = range {}
"""
ON_B1 = (
    "%b1 = after %b %first; %w = shrink %b1 %i shape=[]; %s = store %w 7; %e = end %first %s %i;"
)
ON_C = "%w = shrink %c %i shape=[]; %s = store %w 7; %e = end %s %first %i; %c1 = after %c %e;"


@pytest.mark.parametrize("count", ["0", "2", "2 axis=upcast", "2 axis=thread"])
def test_an_effect_without_the_range_runs_once_before_the_loop(count):
    start, ran = EARLY.format("add %x 10", count), count != "0"
    assert outputs(start + ON_B1 + "%b2 = after %b %e")[0] == ([7, 7, 13] if ran else [1, 2, 13])
    for after in ("%b1 = after %b %e", "%b1 = after %b %first; %b2 = after %b %e"):
        assert outputs(start + ON_C + after) == [[1, 2, 13], [7 * ran] * 2]


def test_the_stores_of_an_early_effect_count_as_the_ends():
    start = EARLY.format("add %x 10", 2)
    assert "the stores of `%e` start from" in reason(start + ON_B1 + "%b2 = after %b1 %e")
    assert "expected an `after`" in reason(start + ON_C)
    assert "an effect that depends on" in reason(start + "%e = end %first %i")
    twice = "%b1 = after %b %first; %b2 = after %b %e; %s1 = store %b1 %z; %s2 = store %b2 %z"
    assert "one store into" in reason(start + ON_C + "%z = stack 0 0 0;" + twice)
    stale = "%w = shrink %b %i shape=[]; %l = load %w; %u = shrink %c %i shape=[];"
    stale += "%s = store %u %l; %e = end %first %s %i; %c1 = after %c %e; %b1 = after %b %e"
    assert outputs(start + stale.replace("%l = load %w", "%l = add %i 1"))[1] == [1, 2]
    assert "no such order" in reason(start + stale)


def test_an_early_loop_and_an_effect_that_is_early_for_the_inner_loop_alone():
    text = """%b = buffer 3 dtype=i32 slot=0; %h = range 3; %u = shrink %b %h shape=[]
    %fill = store %u 9; %eh = end %fill %h; %b1 = after %b %eh
    %i = range 2; %j = range 3; %v = shrink %b1 %i shape=[]; %zero = store %v 0
    %b2 = after %b1 %zero; %w = shrink %b2 %i shape=[]; %old = load %w; %new = add %old %j
    %s = store %w %new; %ej = end %zero %s %j; %ei = end %eh %ej %i; %b3 = after %b %ei"""
    assert outputs(text) == [[3, 3, 9]]


def test_what_an_end_lists_faults_though_no_version_needs_it():
    module = read(EARLY.format("div %x 0", 2) + ON_C + "%b1 = after %b %e")
    with pytest.raises(FaultError):
        uop_ir.interpret(module.graph([module["c1"]]), module.arrays())
    faulty = ON_C.replace("%s = store %w 7", "%q = div 1 %i; %s = store %w %q")
    module = read(EARLY.format("add %x 1", 2) + faulty + "%b1 = after %b %e")
    with pytest.raises(FaultError):
        uop_ir.interpret(module.graph([module["b1"]]), module.arrays())


DOUBLING = """extensions 1; %b = buffer 9 dtype=i32 slot=0 data=[1 2 3 4 5 6 7 8 9]
%i = range {}; %at = add %i {}; %v = shrink %b %i shape=[]; %w = shrink %b %at shape=[]
%x = load %v; %y = add %x %x; %s = store %w %y; %e = end %s %i; %b1 = after %b %e"""


@pytest.mark.parametrize("kind", ["unroll", "vector", "thread"])
def test_a_kind_is_granted_if_safe_and_warned_of_if_not(kind):
    safe = DOUBLING.format(f"4 kind={kind}", 0)
    assert kinds(safe) == {AxisKind(kind)} and not read(safe).warnings
    for text in (DOUBLING.format(f"4 kind={kind}", 1), FIVES.format(size=1, label=f"kind={kind}")):
        text = text if "extensions" in text else "extensions 1;" + text
        assert outputs(text) == outputs(text.replace(f"kind={kind}", ""))
        if kind != "unroll":
            [warning] = read(text).warnings
            assert "runs as a plain one" in warning.reason and kinds(text) == {AxisKind.LOOP}
