"""Small programs with faults that raise nothing, and valid programs that resemble them.

`reported_*.py` has faults, most of them after a public report, and `invented_*.py` has more.
`program(True, around)` runs the fault and `program(False, around)` its corrected twin. The
docstring names the check that must find it, and any error that the run ends in.

`blind_*.py` and `lookalikes_*.py` have valid programs, `program(around)`. The first were written
with no sight of the rules. One whose docstring has `draws:` is a known false alarm.

All of these programs were written and labelled by a language model.

`around(model, optimizer)` is entered around the training.
"""
