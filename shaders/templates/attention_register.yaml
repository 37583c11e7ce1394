axes:
  keys: [4, 2, 1]  # that a thread scores in each step
