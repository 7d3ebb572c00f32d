"""A `pure` function is traced without being followed."""

from uop_tensor import Tensor, jit, pure


def test_what_it_is_passed_is_guarded_and_what_it_finds_itself_is_not():
    weights, calls = {"w": Tensor(2.0)}, []

    @pure
    def scaled(x, table):
        calls.append(len(calls))  # which, if it were followed, would cause a trace on every call
        return x * table["w"]

    step = jit(lambda x: scaled(x, table=weights))
    assert [step(Tensor(3.0)).item() for _ in range(3)] == [6, 6, 6] and calls == [0]
    weights["w"].assign(Tensor(4.0))
    assert step(Tensor(3.0)).item() == 12 and calls == [0]
    weights["w"] = Tensor(5.0)
    assert step(Tensor(3.0)).item() == 15 and calls == [0, 1]


def test_it_may_be_a_method():
    class Doubler:
        @pure
        def twice(self, x):
            """Its words stay."""
            return x * 2

    assert jit(Doubler().twice)(Tensor(1.0)).item() == 2
    assert Doubler.twice.__doc__ == "Its words stay."
