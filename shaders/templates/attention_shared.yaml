axes:
  exchange:
    - {shuffle: true, needs: [subgroups]}
    - {shuffle: false}
  tile:  # `lanes` threads share four queries
    - {rows: 32, columns: 64, lanes: 16}
    - {rows: 32, columns: 32, lanes: 8}
    - {rows: 16, columns: 8, lanes: 8}
    - {rows: 4, columns: 8, lanes: 8}
    - {rows: 32, columns: 16, lanes: 16}
    - {rows: 64, columns: 32, lanes: 16}
