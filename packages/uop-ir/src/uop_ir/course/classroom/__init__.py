"""The teacher's kit, behind `uop grade` and `uop lab handout`.

handout.py        what the students install
submissions.py    what they hand in, and where the stage is in it
scheme.py         the levels to grade, the teacher's hidden ones too, and their points
marking.py        each submission through the grader, in a copy of its own
results.py        the marks as a table, as feedback, and for Gradescope
"""
