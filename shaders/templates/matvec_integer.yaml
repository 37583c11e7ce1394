needs: [subgroups, integer_dot]
axes:
  team:  # `lanes` threads share `rows` rows of the matrix. Other counts, and larger workgroups, gained little
    - {rows: 2, lanes: 32}
    - {rows: 4, lanes: 32}
    - {rows: 2, lanes: 64}
