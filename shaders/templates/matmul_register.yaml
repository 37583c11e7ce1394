axes:
  tile:  # the results that one thread holds
    - {rows: 8, columns: 8}
    - {rows: 8, columns: 4}
    - {rows: 4, columns: 4}
    - {rows: 2, columns: 4}
