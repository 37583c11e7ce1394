axes:
  pixels: [1, 2, 4]  # neighbouring outputs of a row that one thread computes from shared loads
  width: [8, 4, 1]   # channels for each thread
