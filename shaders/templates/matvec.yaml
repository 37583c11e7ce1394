axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  team:  # `lanes` threads share `rows` rows of the matrix, and multiply them by one vector or by `vectors`
    - {rows: 1, lanes: 128}
    - {rows: 2, lanes: 128}
    - {rows: 4, lanes: 128}
    - {rows: 2, lanes: 64}
    - {rows: 4, lanes: 64}
    - {rows: 4, lanes: 32}
    - {rows: 4, lanes: 8}
    - {rows: 4, lanes: 32, vectors: 2}
    - {rows: 2, lanes: 32, vectors: 4}
    - {rows: 4, lanes: 32, vectors: 4}
    - {rows: 4, lanes: 128, vectors: 2}
    - {rows: 2, lanes: 64, vectors: 4}
    - {rows: 2, lanes: 128, vectors: 2}
    - {rows: 2, lanes: 128, vectors: 4}
    - {rows: 1, lanes: 32, lean: true}
    - {rows: 2, lanes: 16, lean: true}
    - {rows: 2, lanes: 16, vectors: 2, lean: true}
