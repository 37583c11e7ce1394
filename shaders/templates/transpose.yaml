axes:
  width: [8, 4]  # the side of the square that one thread turns
