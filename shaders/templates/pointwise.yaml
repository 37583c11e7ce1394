axes:
  width: [8, 4, 2, 1]  # consecutive elements for each thread
