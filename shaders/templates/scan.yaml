axes:
  lanes: [1, 16, 128]  # threads that share one row
