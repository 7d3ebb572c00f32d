"""The `.uir` text form.

Reading goes from bytes to lines (`source`), to statements (`syntax`), to nodes (`build`, by the
table in `forms`), and ends with the rules about the whole program (`parser`). `printer` goes back.
"""
