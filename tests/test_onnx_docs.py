"""The tables of ops in docs/onnx.md are those of the code. To write them again:

python tests/test_onnx_docs.py
"""

from collections import defaultdict
from pathlib import Path

import onnx

from uop_onnx import qlinear, reader, table

PAGE = Path(__file__).resolve().parent.parent / "docs" / "onnx.md"
START = "<!-- `python tests/test_onnx_docs.py` writes the rest of this page. -->\n"


def restrictions(operator, schema):
    """The attributes that it refuses, unless they have their default, or limits to some values."""
    for name in schema.attributes:
        if name not in operator.parameters:
            yield f"no `{name}`"
        elif choices := [str(choice) for choice in operator.choices(name) if choice != ""]:
            yield f"`{name}`: {', '.join(choices)}"


def tables():
    subjects, limits = defaultdict(list), defaultdict(list)
    expanded, lacking = [], []
    for name in sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain}):
        if (schema := reader._schema(name, reader.NEWEST_OPSET)) is None:
            continue
        if operator := table.find(name, reader.NEWEST_OPSET):
            module = operator.function.__module__
            subject = module.rpartition(".")[2] if module.startswith("uop_onnx") else "elementwise"
            subjects[f"`ops/{'layers' if name == 'MatMul' else subject}.py`"].append(name)
            limits["; ".join(sorted(restrictions(operator, schema)))].append(name)
        else:
            (expanded if schema.has_body else lacking).append(name)
    rows = dict(sorted(subjects.items()))
    rows["the standard's function body"] = expanded
    rows[f"`qlinear.py`, in the domain `{qlinear.DOMAIN}`"] = sorted(qlinear.OPS)
    rows["**nowhere: refused**"] = lacking
    lines = ["", "| defined in | ops |", "|---|---|"]
    lines += [f"| {where} | {', '.join(names)} |" for where, names in rows.items()]
    lines += ["", "| ops | the attribute values that are taken |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {words} |" for words, names in limits.items() if words]
    return "\n".join(lines) + "\n"


def test_the_tables_of_ops_are_up_to_date():
    assert PAGE.read_text("utf-8").partition(START)[2] == tables()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(START)[0] + START + tables(), "utf-8")
