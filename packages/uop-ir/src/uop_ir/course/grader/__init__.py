"""The grader behind `uop check`: it compares one stage with the interpreter, level by level.

    levels/, cases.py, randoms.py    what is asked: fixed cases, then seeded random programs
    judges.py, compare.py            one program through the stage, and what is wrong with it
    worker.py                        the process in which that happens, which may crash or hang
    meter.py, own_work.py            its limits on time and memory, and on calling our stage
    listing.py, shrinking.py         programs as lines of text, and making a failing one small
    grading.py, report.py            the whole run, and its results as text, JSON and JUnit
    foreign.py, foreign_judges.py    the same service for a compiler in any language

Every case is a `.uir` program, so every failure is a file that can be read, run and repeated.
"""
