"""The operations on tensors, by subject.

Each comes in two parts. The public function takes tensors and tidies its arguments. The private
one beside it takes `UOp`s, checks shapes and builds the graph; it runs once for each signature.
"""
