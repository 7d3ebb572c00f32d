"""The tools of a course: the grader, the explainer and the labs. Nothing else imports them."""
