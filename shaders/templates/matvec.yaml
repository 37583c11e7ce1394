axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  team:  # `lanes` threads share `rows` rows of the matrix
    - {rows: 1, lanes: 128}
    - {rows: 2, lanes: 128}
    - {rows: 4, lanes: 128}
    - {rows: 4, lanes: 64}
    - {rows: 4, lanes: 32}
    - {rows: 4, lanes: 8}
