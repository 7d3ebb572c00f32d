"""The parts of a lab's GitHub Classroom workflow that are repeated for each step."""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir.course.grader.cases import Level

_STEP = """\
      - name: Step {step}, {level}
        id: step{step}
        uses: classroom-resources/autograding-command-grader@v1
        with:
          test-name: Step {step}, {level}
          command: uop check {kind} {spec} --level {level} --own-work
          timeout: 10
          max-score: 1"""
_RESULT = "          STEP{step}_RESULTS: ${{{{ steps.step{step}.outputs.result }}}}"


def workflow_fields(kind: str, spec: str, levels: Sequence[tuple[int, Level]]) -> dict[str, str]:
    """What `classroom.yml.in` leaves to be filled in."""
    steps = [_STEP.format(kind=kind, spec=spec, step=k, level=level.name) for k, level in levels]
    return {
        "workflow_steps": "\n".join(steps),
        "workflow_results": "\n".join(_RESULT.format(step=k) for k, _ in levels),
        "workflow_runners": ",".join(f"step{k}" for k, _ in levels),
    }
