axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  team:  # `lanes` threads share `rows` rows of the matrix, and each reads `span` elements at most at a time
    - {rows: 1, lanes: 32, span: 32}
    - {rows: 1, lanes: 64, span: 32}
    - {rows: 1, lanes: 128, span: 32}
    - {rows: 2, lanes: 64, span: 32}
    - {rows: 2, lanes: 128, span: 32}
    - {rows: 4, lanes: 8, span: 32}
    - {rows: 4, lanes: 32, span: 32}
    - {rows: 4, lanes: 64, span: 32}
    - {rows: 4, lanes: 128, span: 32}
    - {rows: 8, lanes: 64, span: 32}
    - {rows: 8, lanes: 128, span: 32}
    - {rows: 2, lanes: 128, span: 16}
    - {rows: 4, lanes: 128, span: 16}
    - {rows: 4, lanes: 64, span: 16}
    - {rows: 4, lanes: 32, span: 16}
    - {rows: 8, lanes: 128, span: 16}
    - {rows: 2, lanes: 128, span: 8}
    - {rows: 4, lanes: 128, span: 8}
    - {rows: 8, lanes: 128, span: 8}
    - {rows: 8, lanes: 32, span: 8}
