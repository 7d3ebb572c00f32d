"""Loops, lowered to kernels, against a naive reading of the language."""

from collections import Counter

import pytest
from naive_loops import Fault, Naive, random_program

from uop_ir import FaultError, Op, ParseError, interpret, lower_loops, parse, toposort


def outputs(text):
    module = parse(text)
    arrays = module.arrays()
    interpret(module.graph(), arrays)
    return [array.tolist() for array in arrays]


def test_random_loops_leave_what_a_naive_evaluator_does():
    seen = Counter()
    for seed in range(250):
        text = random_program(seed)
        try:
            module = parse(text)
        except ParseError as error:
            assert "no such order" in error.reason or "one store into" in error.reason, text
            continue
        naive = Naive(text)
        sunk = [u for u in naive.lines if naive.places[u] != naive.around(u)]
        seen.update(valid=1, loops=bool(naive.ends), sunk=bool(sunk))
        try:
            expected = naive.outputs()
        except Fault:
            seen["faults"] += 1
            with pytest.raises(FaultError):
                interpret(module.graph(), module.arrays())
        else:
            assert outputs(text) == expected, text
    assert seen["loops"] > 80 and seen["sunk"] > 8 and seen["faults"] > 4, seen


ACCUMULATE = """
%b = buffer 1 dtype=i32 slot=0 data=[10]
%v = shrink %b 0 shape=[]
%x = load %v
%i = range 3
%y = {}
%s = store %v %y
%e = end %s %i
%b1 = after %b %e
"""


@pytest.mark.parametrize(
    ("update", "more", "expected"),
    [
        ("add %x %i", "", 13),
        ("add %x %i", "%unused = add %x 1", 12),
        ("add %x %i", "%t = assert %x 10", 12),
        ("add %x %i", "%unused = mul %x %i", 13),
        ("add %x %i", "%j = range 2\n%unused = mul %x %j", 12),
        ("add %x %i", "%again = load %v\n%unused = stack %again", 12),
        ("sub %x %i", "", 7),
        ("sub %i %x", "", -8),  # `neg %x` is a use outside the loop
    ],
)
def test_every_line_of_the_file_decides_where_a_load_runs(update, more, expected):
    assert outputs(ACCUMULATE.format(update) + more) == [[expected]]


@pytest.mark.parametrize(("update", "expected"), [("add %i 0", 9), ("add %x %i", 19)])
def test_a_loop_may_overwrite_the_count_that_it_loaded(update, expected):
    assert outputs(ACCUMULATE.format(update).replace("range 3", "range %x")) == [[expected]]


def test_a_load_used_only_by_an_inner_loop_that_does_not_write_it_stays_outside():
    text = """
    %b = buffer 2 dtype=i32 slot=0 data=[5 0]
    %c = buffer 2 dtype=i32 slot=1
    %v = shrink %b 0 shape=[]
    %x = load %v
    %i = range 2
    %k = range 1
    %at = add %i %k
    %w = shrink %c %at shape=[]
    %s = store %w %x
    %inner = end %s %k
    %t = store %v %i
    %outer = end %t %inner %i
    %b1 = after %b %outer
    %c1 = after %c %outer
    """
    assert outputs(text) == [[1, 0], [5, 5]]


def test_a_vector_is_read_whole_before_any_of_it_is_written():
    text = """
    %b = buffer 4 dtype=i32 slot=0 data=[1 2 3 4]
    %v = shrink %b 0 shape=[2]
    %x = load %v
    %i = range 2
    %at = add %i 1
    %w = shrink %b %at shape=[2]
    %s = store %w %x
    %e = end %s %i
    %b1 = after %b %e
    """
    assert outputs(text) == [[1, 1, 1, 1]]


def test_stores_with_no_after_outside_are_seen_only_by_their_loop():
    text = """
    %b = buffer 1 dtype=i32 slot=0 data=[10]
    %c = buffer 3 dtype=i32 slot=1
    %v = shrink %b 0 shape=[]
    %x = load %v
    %i = range 3
    %y = add %x %i
    %s = store %v %y
    %own = after %b %s
    %w = shrink %c %i shape=[]
    %t = store %w %y
    %e = end %s %t %i
    %c1 = after %c %e
    """
    assert outputs(text) == [[10], [10, 11, 13]]


EMPTY_INNER = """
%b = buffer 1 dtype=i32 slot=0
%row = stack 1 2
%i = range {}
%k = range 0
%d = {}
%y = add %d %k
%z = add %y %i
%v = shrink %b 0 shape=[]
%s = store %v %z
%inner = end %s %k
%outer = end %inner %i
%b1 = after %b %outer
"""


@pytest.mark.parametrize(
    ("count", "value", "faults"),
    [
        (3, "div 1 %i", True),
        (3, "index %row %i", True),
        (2, "index %row %i", False),
        (33, "shl 1 %i", True),
        (0, "div 1 %i", False),
        (0, "div 1 0", True),
        (3, "div 1 %k", False),
    ],
)
def test_a_value_faults_in_the_loops_that_it_depends_on(count, value, faults):
    if faults:
        with pytest.raises(FaultError):
            outputs(EMPTY_INNER.format(count, value))
    else:
        assert outputs(EMPTY_INNER.format(count, value)) == [[0]]


def test_a_matrix_is_indexed_in_row_major_order():
    text = """
    %a = buffer 6 dtype=i32 slot=0 data=[0 1 2 3 4 5]
    %flat = load %a
    %m = reshape %flat shape=[2 3]
    %i = range 3
    %j = range 2
    %x = index %m %j %i
    %same = reshape %x shape=[]
    %row = mul %i 2
    %at = add %row %j
    %v = shrink %a %at shape=[]
    %s = store %v %same
    %inner = end %s %j
    %outer = end %inner %i
    %a1 = after %a %outer
    """
    assert outputs(text) == [[0, 3, 1, 4, 2, 5]]


def test_equal_loops_become_equal_kernels():
    rows = ["%m0 = buffer 8 dtype=i32 slot=0"]
    for k in range(2):
        rows += [
            f"%i{k} = range 8",
            f"%v{k} = shrink %m{k} %i{k} shape=[]",
            f"%s{k} = store %v{k} %i{k}",
            f"%e{k} = end %s{k} %i{k}",
            f"%m{k + 1} = after %m{k} %e{k}",
        ]
    graph = parse("\n".join(rows)).graph()
    first, second = (u.arg for u in toposort(graph.roots) if u.op is Op.KERNEL)
    assert first == second
    assert lower_loops(graph) is graph
