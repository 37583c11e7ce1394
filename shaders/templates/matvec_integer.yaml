needs: [subgroups, integer_dot]
axes:
  team:  # `lanes` threads share `rows` rows of the matrix. More rows, and larger workgroups, gained nothing
    - {rows: 1, lanes: 32}
    - {rows: 2, lanes: 32}
    - {rows: 4, lanes: 32}
    - {rows: 2, lanes: 64}
